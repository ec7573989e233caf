# The paper's BMIL, with ResNet-50 at 288x144. It needs a GPU.
_BASE_:
  - ../bmil/sysu.yaml
  - ../../configs/datasets/folder.yaml
# The paper halves the visible images because SYSU-MM01 has twice as many of them.
labeler:
  halves: false
method:
  halves: false
