# Unsupervised OTLA on one trial of RegDB. The method's defaults are the paper's, and its assigner is `ot`.
_BASE_: [../../configs/datasets/regdb.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: spcl
  steps: 50
method:
  name: otla
  passes: 2
  modality_classifier:
    reversal_rate: 5
