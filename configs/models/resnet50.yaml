model:
  backbone: resnet50
  weights: imagenet
