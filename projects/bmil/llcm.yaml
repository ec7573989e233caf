# BMIL on LLCM, with the SYSU-MM01 settings, untuned. The modalities are near in size, so the visible one is not halved.
_BASE_: [../../configs/datasets/llcm.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: dbscan
  halves: false
method:
  name: bmil
  halves: false
