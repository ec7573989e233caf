# ADCA on drawn pedestrians.
_BASE_:
  - ../../configs/datasets/toy.yaml
  - ../../configs/models/resnet18.yaml
  - ../../configs/stages/dual_toy.yaml
method:
  name: adca
