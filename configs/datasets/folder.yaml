# Add data.root=FOLDER to the command, or data.manifest=FILE.csv.
data:
  name: folder
