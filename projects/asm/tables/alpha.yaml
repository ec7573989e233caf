title: ASM's soft-label rate on SYSU-MM01
config: ../sysu.yaml
modes: [all, indoor]
# The supplement finds 0.5 best. At 1 the labels are hard.
rows:
  - grid: {method.alpha: [0.1, 0.3, 0.5, 0.7, 0.9, 1]}
