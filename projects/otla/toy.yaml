# Unsupervised OTLA on drawn pedestrians, cut down to a few minutes on a CPU. `make demo` runs it.
_BASE_: [../../configs/datasets/toy.yaml, ../../configs/models/resnet18.yaml]
labeler:
  name: spcl
  epochs: 3
  steps: 60
  k1: 16
  eps: 0.5
method:
  name: otla
  # In the released order the first epoch trains on random infrared labels, and a run this short never recovers.
  order: assign_first
  sampler: {classes: 8, instances: 2}
  optimizer: {warmup_epochs: 4, milestones: [13]}
  modality_classifier: {reversal_rate: 5}
train:
  epochs: 16
  steps: 25
  evaluate_every: 0
