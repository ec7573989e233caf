# BMIL with ResNet-18, small batches and narrow neighbourhoods, for about a thousand images of each modality.
_BASE_:
  - ../bmil/toy.yaml
  - ../../configs/datasets/folder.yaml
data:
  size: [128, 64]
