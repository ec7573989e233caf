# ASM on one trial of RegDB.
_BASE_:
  - ../../configs/datasets/regdb.yaml
  - ../../configs/models/resnet50.yaml
  - ../../configs/stages/pgm_regdb.yaml
method:
  name: asm
