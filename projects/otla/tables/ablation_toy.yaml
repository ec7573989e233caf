title: OTLA's ablation on the toy set, unsupervised
config: ../toy.yaml
modes: [all]
seeds: [0, 1, 2]
rows:
  - name: base
    overrides:
      - assigner.name=none
      - method.weights.modality=0
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
  - name: L_D
    overrides:
      - assigner.name=none
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
  - name: L_a
    overrides:
      - assigner.name=none
      - method.weights.modality=0
  - name: L_D + assignment
    overrides:
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
  - name: L_a + assignment
    overrides:
      - method.weights.modality=0
  - name: L_D + L_a + assignment
    overrides: []
