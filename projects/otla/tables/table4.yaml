title: OTLA's supplement, Table 4, unsupervised with MMT on SYSU-MM01
config: ../sysu.yaml
overrides: [labeler.name=mmt, labeler.steps=400]
modes: [all, indoor]
metrics: [rank1, rank10, rank20, mAP]
# The supplement also has a row from DukeMTMC-reID. That set has been withdrawn, so the row is left out.
rows:
  - name: from Market-1501
    overrides: [source.name=market]
    published:
      all: [23.46, 63.95, 78.20, 20.35]
      indoor: [21.15, 63.04, 80.12, 29.81]
  - name: from MSMT17
    overrides: [source.name=msmt17]
    published:
      all: [23.90, 62.66, 77.47, 21.49]
      indoor: [22.24, 64.27, 79.89, 30.67]
