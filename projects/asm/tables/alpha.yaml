title: ASM's soft-label rate on SYSU-MM01
config: ../sysu.yaml
modes: [all, indoor]
# The supplement finds 0.5 best. At 1 the labels are hard.
rows:
  - {name: alpha 0.1, overrides: [method.alpha=0.1], sweep: [alpha, 0.1]}
  - {name: alpha 0.3, overrides: [method.alpha=0.3], sweep: [alpha, 0.3]}
  - {name: alpha 0.5, overrides: [method.alpha=0.5], sweep: [alpha, 0.5]}
  - {name: alpha 0.7, overrides: [method.alpha=0.7], sweep: [alpha, 0.7]}
  - {name: alpha 0.9, overrides: [method.alpha=0.9], sweep: [alpha, 0.9]}
  - {name: alpha 1, overrides: [method.alpha=1], sweep: [alpha, 1]}
