# SWIFT with the papers' backbone and longer fine-tuning, since the benchmarks have many front-to-back pairs.
_BASE_: ../models/resnet50.yaml
data:
  size: [256, 128]
method:
  name: swift
  model: {second_look: 1}
  optimizer: {lr: 1e-4}
  sampler: {batch_size: 64, instances: 4}
  view: [random_sensor, pad_crop, flip, normalize, erase]
train:
  epochs: 20
  steps: 200
  evaluate_every: 0
