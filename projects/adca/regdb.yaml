# ADCA on one trial of RegDB.
_BASE_: [../../configs/datasets/regdb.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: dbscan
  eps: 0.3
  steps: 100
method:
  name: adca
train:
  steps: 100
