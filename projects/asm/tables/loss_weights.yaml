title: ASM's loss weights on SYSU-MM01
config: ../sysu.yaml
modes: [all, indoor]
# The supplement finds 0.5 best for both.
rows:
  - grid: {method.soft_weight: [0, 0.25, 0.5, 1]}
  - grid: {method.hard_weight: [0, 0.25, 0.5, 1]}
