# SWIFT on your own crops: the closed form, then fine-tuning, which is kept only if it helps.
_BASE_: [../../configs/datasets/folder.yaml, ../../configs/models/resnet18.yaml]
data:
  size: [128, 64]
labeler:
  name: swift
  # SWIFT has no labeling stage. These serve method.name=none.
  epochs: 6
  steps: 25
  sampler: {batch_size: 32, instances: 4}
  view: [{name: pad_crop, padding: 4}, flip, normalize, erase]
method:
  name: swift
train:
  evaluate_every: 0
