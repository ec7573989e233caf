# The supervised baseline on LLCM, with the settings of the other two benchmarks, untuned.
_BASE_: [../../configs/datasets/llcm.yaml, ../../configs/models/resnet50.yaml]
method:
  name: supervised
  # CAJ's loss as its code computes it, which is behind the published figures.
  losses: {metric: {squared: true, epsilon: 1e-6}}
