title: OTLA's supplement, Table 1, unsupervised with SpCL on SYSU-MM01
config: ../sysu.yaml
modes: [all, indoor]
metrics: [rank1, rank10, rank20, mAP]
# The supplement also has a row from DukeMTMC-reID. That set has been withdrawn, so the row is left out.
rows:
  - name: no source
    published:
      all: [26.24, 67.63, 80.75, 24.05]
      indoor: [24.86, 71.15, 84.38, 35.14]
  - name: from Market-1501
    overrides: [source.name=market]
    published:
      all: [29.98, 71.79, 83.85, 27.13]
      indoor: [29.80, 74.14, 87.64, 38.79]
  - name: from MSMT17
    overrides: [source.name=msmt17]
    published:
      all: [30.06, 68.68, 82.15, 25.48]
      indoor: [26.04, 71.29, 85.78, 35.85]
