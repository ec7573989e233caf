data:
  name: toy
  size: [96, 48]
