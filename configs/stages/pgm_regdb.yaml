# PGM's two stages on RegDB, which ASM shares.
labeler:
  name: dbscan
  eps: 0.3
  epochs: 30
  steps: 100
  optimizer: {milestones: [10, 20]}
  infrared_view: [pad_crop, flip, normalize, channel_erase, adaptive_gray]
method:
  optimizer: {milestones: [10, 20]}
train:
  epochs: 30
  steps: 100
