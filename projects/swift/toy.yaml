# The whole of SWIFT on drawn pedestrians. `make demo` runs it.
_BASE_: ../custom/folder.yaml
data:
  name: toy
