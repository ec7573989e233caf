# Unsupervised OTLA on LLCM.
# The paper has no LLCM result, so these are its SYSU-MM01 settings, untuned.
_BASE_: [../../configs/datasets/llcm.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: spcl
  steps: 800
method:
  name: otla
