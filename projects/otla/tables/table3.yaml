title: OTLA's supplement, Table 3, unsupervised with HCD on SYSU-MM01
config: ../sysu.yaml
overrides: [labeler.name=hcd]
modes: [all, indoor]
metrics: [rank1, rank10, rank20, mAP]
# The supplement also has a row from DukeMTMC-reID. That set has been withdrawn, so the row is left out.
rows:
  - name: no source
    published:
      all: [17.14, 53.88, 69.52, 16.76]
      indoor: [19.74, 63.90, 80.71, 28.57]
  - name: from Market-1501
    overrides: [source.name=market]
    published:
      all: [17.41, 54.04, 69.71, 16.71]
      indoor: [22.01, 64.99, 83.06, 30.57]
  - name: from MSMT17
    overrides: [source.name=msmt17]
    published:
      all: [17.62, 55.04, 70.10, 16.82]
      indoor: [20.24, 63.22, 79.26, 29.61]
