# BMIL on your own crops. The number of training images in the larger modality chooses one of these recipes.
_BY_SIZE_:
  0: small.yaml
  1500: medium.yaml
  5000: large.yaml
