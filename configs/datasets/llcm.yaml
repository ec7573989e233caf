# Add data.root=FOLDER to the command.
data:
  name: llcm
