# MMT's labels under OTLA, on drawn pedestrians. The source set is other drawn people.
_BASE_: ../otla/toy.yaml
source:
  name: toy
  seed: 100
labeler:
  name: mmt
  epochs: 3
  steps: 20
  k1: 12
  eps: 0.5
  sampler: {batch_size: 32}
  pretraining:
    epochs: 1
    steps: 40
    optimizer: {warmup_epochs: 0}
    view: &view [flip, {name: pad_crop, padding: 4}, normalize]
  model: {bn_group_size: 0}
  view: *view
