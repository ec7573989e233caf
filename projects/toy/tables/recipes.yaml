title: Every recipe on the toy set
config: ../../otla/toy.yaml
modes: [all]
seeds: [0, 1, 2]
rows:
  - {name: untrained, overrides: [labeler.name=truth, train.epochs=0]}
  - {name: OTLA with SpCL}
  - {name: OTLA with HCD, config: ../../hcd/toy.yaml}
  - {name: OTLA with MMT, config: ../../mmt/toy.yaml}
  - {name: OTLA semi-supervised, overrides: [labeler.name=truth]}
  - {name: OTLA supervised, overrides: [labeler.name=truth, assigner.name=truth]}
  - {name: supervised baseline, config: ../../supervised/toy.yaml}
  - {name: ADCA, config: ../../adca/toy.yaml}
  - {name: ADCA unlinked, config: ../../adca/toy.yaml, overrides: [method.infrared_share=0]}
  - {name: PGM, config: ../../pgm/toy.yaml}
  - {name: PGM unlinked, config: ../../pgm/toy.yaml, overrides: [assigner.name=none]}
  - {name: ASM, config: ../../asm/toy.yaml}
  - {name: ASM unlinked, config: ../../asm/toy.yaml, overrides: [assigner.name=none]}
  - {name: BMIL, config: ../../bmil/toy.yaml}
  - {name: BMIL unlinked, config: ../../bmil/toy.yaml, overrides: [method.global_weight=0, train.steps=26]}
