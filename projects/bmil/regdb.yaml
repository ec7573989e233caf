# BMIL on one trial of RegDB.
_BASE_: [../../configs/datasets/regdb.yaml, ../../configs/models/resnet50.yaml]
model:
  bn_group_size: 128
labeler:
  name: dbscan
  eps: 0.3
  steps: 100
  halves: false
  sampler: {batch_size: 64}
  infrared_view: [pad_crop, flip, normalize, channel_erase, adaptive_gray]
method:
  name: bmil
  halves: false
  sampler: {batch_size: 64}
  clustering: {eps: 0.3}
train:
  steps: 100
