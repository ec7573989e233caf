# The small recipe with longer epochs, for a few thousand images of each modality.
_BASE_: small.yaml
labeler:
  steps: 45
train:
  steps: 23
