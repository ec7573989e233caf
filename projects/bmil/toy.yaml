# BMIL on drawn pedestrians. An iteration of its second stage is two steps, so there are half as many.
_BASE_:
  - ../../configs/datasets/toy.yaml
  - ../../configs/models/resnet18.yaml
  - ../../configs/stages/two_stream_toy.yaml
labeler:
  halves: false
method:
  name: bmil
  halves: false
  clustering: {k1: 20, k2: 4, eps: 0.5}
train:
  steps: 13
