# ASM on SYSU-MM01, for which the method's defaults are set.
_BASE_: [../../configs/datasets/sysu.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: dbscan
method:
  name: asm
