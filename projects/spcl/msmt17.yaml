# Unsupervised SpCL on MSMT17. Add source.name=market source.root=FOLDER to adapt from a labelled set.
_BASE_: [../../configs/datasets/msmt17.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: spcl
  steps: 800
method:
  name: none
