title: ASM's ablation on SYSU-MM01
config: ../sysu.yaml
modes: [all, indoor]
# The published figures are second-hand: see the project's README.
rows:
  - name: M1, PGM with L_accl
    config: ../../pgm/sysu.yaml
    overrides: [assigner.name=pgm]
    published: {all: [56.87, 51.62], indoor: [55.53, 63.13]}
  - name: M2, CAM with L_accl
    config: ../../pgm/sysu.yaml
    overrides: [assigner.name=asm]
    published: {all: [59.63, 57.16], indoor: [60.25, 67.27]}
  - name: M3, PGM with L_csc
    overrides: [assigner.name=pgm, method.hard_weight=0]
    published: {all: [58.21, 53.97], indoor: [57.02, 63.99]}
  - name: M4, CAM with L_csc
    overrides: [assigner.name=asm, method.hard_weight=0]
    published: {all: [62.87, 61.09], indoor: [68.89, 75.04]}
  - name: M5, PGM with L_csc + L_chc
    overrides: [assigner.name=pgm]
    published: {all: [61.56, 59.05], indoor: [62.99, 69.63]}
  - name: M6, CAM with L_csc + L_chc
    overrides: [assigner.name=asm]
    published: {all: [65.07, 63.37], indoor: [71.08, 76.91]}
