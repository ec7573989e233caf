# The two stages of ADCA, PGM, ASM and BMIL, cut down to the toy set and a few minutes on a CPU.
labeler:
  name: dbscan
  epochs: 6
  steps: 25
  k1: 12
  eps: 0.5
  mirror: false
  sampler: &visible {batch_size: 24, instances: 4}
  infrared_sampler: &infrared {batch_size: 32, instances: 4}
  view: &plain [&crop {name: pad_crop, padding: 4}, flip, normalize, channel_erase]
  augmented_view: &augmented [*crop, flip, jitter, normalize, channel_erase, channel_exchange]
  infrared_view: &gray [*crop, flip, normalize, channel_erase, adaptive_gray]
method:
  mirror: false
  optimizer: {milestones: [8]}
  sampler: *visible
  infrared_sampler: *infrared
  view: *plain
  augmented_view: *augmented
  infrared_view: *gray
train:
  epochs: 10
  steps: 25
  evaluate_every: 0
