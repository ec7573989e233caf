title: ASM's ablation on the toy set
config: ../toy.yaml
modes: [all]
seeds: [0, 1, 2]
rows:
  - name: M1, PGM with L_accl
    config: ../../pgm/toy.yaml
    overrides: [assigner.name=pgm]
  - name: M2, CAM with L_accl
    config: ../../pgm/toy.yaml
    overrides: [assigner.name=asm]
  - name: M3, PGM with L_csc
    overrides: [assigner.name=pgm, method.hard_weight=0]
  - name: M4, CAM with L_csc
    overrides: [assigner.name=asm, method.hard_weight=0]
  - name: M5, PGM with L_csc + L_chc
    overrides: [assigner.name=pgm]
  - name: M6, CAM with L_csc + L_chc
    overrides: [assigner.name=asm]
