title: OTLA's supplement, Table 2, unsupervised with SpCL on RegDB
config: ../regdb.yaml
modes: [visible_to_thermal, thermal_to_visible]
metrics: [rank1, rank10, rank20, mAP]
trials: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
# The supplement also has a row from DukeMTMC-reID. That set has been withdrawn, so the row is left out.
rows:
  - name: no source
    published:
      visible_to_thermal: [25.78, 46.26, 55.34, 24.93]
      thermal_to_visible: [30.49, 47.52, 56.12, 26.49]
  - name: from Market-1501
    overrides: [source.name=market]
    published:
      visible_to_thermal: [29.66, 50.68, 60.19, 26.67]
      thermal_to_visible: [32.28, 53.25, 61.60, 26.72]
  - name: from MSMT17
    overrides: [source.name=msmt17]
    published:
      visible_to_thermal: [32.86, 54.17, 62.48, 29.69]
      thermal_to_visible: [32.14, 56.07, 64.95, 28.64]
