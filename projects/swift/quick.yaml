# SWIFT's closed form alone, on your own crops. It takes no gradient step.
_BASE_: ../custom/folder.yaml
train:
  epochs: 0
