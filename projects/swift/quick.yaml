# SWIFT's closed form alone, on your own crops. It takes no gradient step, and looks at each image once.
_BASE_: ../custom/folder.yaml
method:
  model: {second_look: 0}
train:
  epochs: 0
