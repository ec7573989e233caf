title: OTLA's ablation on SYSU-MM01
config: ../sysu.yaml
modes: [all]
rows:
  - name: unsupervised, base
    overrides:
      - source.name=market
      - assigner.name=none
      - method.weights.modality=0
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
    published: {all: [12.62, 12.73]}
  - name: unsupervised, L_D
    overrides:
      - source.name=market
      - assigner.name=none
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
    published: {all: [16.62, 15.94]}
  - name: unsupervised, L_a
    overrides:
      - source.name=market
      - assigner.name=none
      - method.weights.modality=0
    published: {all: [12.65, 12.81]}
  - name: unsupervised, L_D + assignment
    overrides:
      - source.name=market
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
    published: {all: [20.90, 19.83]}
  - name: unsupervised, L_a + assignment
    overrides:
      - source.name=market
      - method.weights.modality=0
    published: {all: [19.64, 19.74]}
  - name: unsupervised, L_D + L_a + assignment
    overrides:
      - source.name=market
    published: {all: [29.98, 27.13]}
  - name: semi-supervised, base
    overrides:
      - labeler.name=truth
      - assigner.name=none
      - method.weights.modality=0
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
    published: {all: [12.25, 14.66]}
  - name: semi-supervised, L_D
    overrides:
      - labeler.name=truth
      - assigner.name=none
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
    published: {all: [23.69, 24.71]}
  - name: semi-supervised, L_a
    overrides:
      - labeler.name=truth
      - assigner.name=none
      - method.weights.modality=0
    published: {all: [13.86, 14.72]}
  - name: semi-supervised, L_D + assignment
    overrides:
      - labeler.name=truth
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
    published: {all: [33.89, 32.44]}
  - name: semi-supervised, L_a + assignment
    overrides:
      - labeler.name=truth
      - method.weights.modality=0
    published: {all: [36.31, 34.66]}
  - name: semi-supervised, L_D + L_a + assignment
    overrides:
      - labeler.name=truth
    published: {all: [48.15, 43.86]}
  - name: supervised, base
    overrides:
      - labeler.name=truth
      - assigner.name=truth
      - method.weights.modality=0
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
    published: {all: [62.015, 57.96]}
  - name: supervised, L_D
    overrides:
      - labeler.name=truth
      - assigner.name=truth
      - method.weights.visible_alignment=0
      - method.weights.infrared_alignment=0
    published: {all: [58.59, 52.885]}
  - name: supervised, L_a
    overrides:
      - labeler.name=truth
      - assigner.name=truth
      - method.weights.modality=0
    published: {all: [65.16, 60.385]}
  - name: supervised, L_D + L_a
    overrides:
      - labeler.name=truth
      - assigner.name=truth
    published: {all: [63.69, 58.305]}
