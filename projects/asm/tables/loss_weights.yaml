title: ASM's loss weights on SYSU-MM01
config: ../sysu.yaml
modes: [all, indoor]
# The supplement finds 0.5 best for both.
rows:
  - {name: soft_weight 0, overrides: [method.soft_weight=0], sweep: [soft_weight, 0]}
  - {name: soft_weight 0.25, overrides: [method.soft_weight=0.25], sweep: [soft_weight, 0.25]}
  - {name: soft_weight 0.5, overrides: [method.soft_weight=0.5], sweep: [soft_weight, 0.5]}
  - {name: soft_weight 1, overrides: [method.soft_weight=1], sweep: [soft_weight, 1]}
  - {name: hard_weight 0, overrides: [method.hard_weight=0], sweep: [hard_weight, 0]}
  - {name: hard_weight 0.25, overrides: [method.hard_weight=0.25], sweep: [hard_weight, 0.25]}
  - {name: hard_weight 0.5, overrides: [method.hard_weight=0.5], sweep: [hard_weight, 0.5]}
  - {name: hard_weight 1, overrides: [method.hard_weight=1], sweep: [hard_weight, 1]}
