# The whole of SWIFT on drawn pedestrians, at the other toy recipes' size and with shorter fine-tuning.
# `make demo` runs it.
_BASE_: ../custom/folder.yaml
data:
  name: toy
  size: [96, 48]
train:
  epochs: 4
