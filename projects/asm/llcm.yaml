# ASM on LLCM, with the SYSU-MM01 settings, untuned.
_BASE_: [../../configs/datasets/llcm.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: dbscan
method:
  name: asm
