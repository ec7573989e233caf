# The supervised baseline on drawn pedestrians: 600 steps of 48 images, a little less than BMIL's toy recipe sees.
_BASE_: [../../configs/datasets/toy.yaml, ../../configs/models/resnet18.yaml]
method:
  name: supervised
  mirror: false
  sampler: {classes: 8, instances: 2}
  # At the authors' tenth of the rate, the backbone learns too little in so few steps. Erasing slows it too.
  optimizer: {name: adam, lr: 3.5e-3, backbone_factor: 0.5, warmup_epochs: 2, schedule: cosine}
  view: [&crop {name: pad_crop, padding: 4}, flip, normalize]
  augmented_view: [*crop, flip, jitter, normalize, channel_exchange]
  infrared_view: [*crop, flip, normalize, adaptive_gray]
train:
  epochs: 20
  steps: 30
  evaluate_every: 0
