# Unsupervised HCD on Market-1501. Add source.name=msmt17 source.root=FOLDER to adapt from a labelled set.
_BASE_: [../../configs/datasets/market.yaml, ../../configs/models/resnet50.yaml]
labeler:
  name: hcd
method:
  name: none
