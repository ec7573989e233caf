# MMT from MSMT17 to Market-1501. Add source.root=FOLDER to the command.
_BASE_: [../../configs/datasets/market.yaml, ../../configs/models/resnet50.yaml]
source:
  name: msmt17
labeler:
  name: mmt
method:
  name: none
