# The supervised baseline on one trial of RegDB. It reads the true identities of both modalities.
_BASE_: [../../configs/datasets/regdb.yaml, ../../configs/models/resnet50.yaml]
method:
  name: supervised
  # CAJ's loss as its code computes it, which is behind the published figures.
  losses: {metric: {squared: true, epsilon: 1e-6}}
