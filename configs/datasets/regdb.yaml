# Add data.root=FOLDER to the command. A published figure is the mean of ten runs, with data.trial from 1 to 10.
data:
  name: regdb
  trial: 1
