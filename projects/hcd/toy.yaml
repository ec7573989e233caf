# HCD's labels under OTLA, on drawn pedestrians.
_BASE_: ../otla/toy.yaml
labeler:
  name: hcd
  k1: 12
  eps: 0.5
  dynamics: {window: 32, attach_neighbours: 5, group_neighbours: 8}
  model: {bn_group_size: 0}
  view: [flip, {name: pad_crop, padding: 4}, normalize]
