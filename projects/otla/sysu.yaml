# Unsupervised OTLA on SYSU-MM01. The method's defaults are the paper's, and its assigner is `ot`.
_BASE_: [../../configs/datasets/sysu.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: spcl
  steps: 800
method:
  name: otla
