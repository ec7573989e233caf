# ASM on drawn pedestrians.
_BASE_:
  - ../../configs/datasets/toy.yaml
  - ../../configs/models/resnet18.yaml
  - ../../configs/stages/two_stream_toy.yaml
method:
  name: asm
