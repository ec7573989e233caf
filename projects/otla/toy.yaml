# Unsupervised OTLA on drawn pedestrians, cut down to a few minutes on a CPU.
_BASE_: [../../configs/datasets/toy.yaml, ../../configs/models/resnet18.yaml]
labeler:
  name: spcl
  epochs: 4
  steps: 40
  # People have 16 small images each, so neighbourhoods are narrower and augmentation is milder than the paper's.
  k1: 12
  eps: 0.5
  model: {bn_group_size: 0}
  view: [flip, {name: pad_crop, padding: 4}, normalize]
method:
  name: otla
  # In the released order the first epoch trains on random infrared labels, which a run this short cannot afford.
  order: assign_first
  # The paper's 0.1 teaches the infrared classes too slowly for 600 steps.
  weights: {infrared_identity: 1.0}
  sampler: {classes: 8, instances: 2}
  optimizer: {warmup_epochs: 4, milestones: [16]}
  modality_classifier: {reversal_rate: 5}
train:
  epochs: 20
  steps: 30
  evaluate_every: 0
