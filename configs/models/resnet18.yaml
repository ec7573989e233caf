model:
  backbone: resnet18
  weights: imagenet
