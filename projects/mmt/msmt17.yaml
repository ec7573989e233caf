# MMT from Market-1501 to MSMT17. Add source.root=FOLDER to the command.
_BASE_: [../../configs/datasets/msmt17.yaml, ../../configs/models/resnet50.yaml]
source:
  name: market
labeler:
  name: mmt
method:
  name: none
