# Add data.root=FOLDER to the command.
data:
  name: msmt17
