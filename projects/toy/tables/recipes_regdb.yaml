# The toy recipes as they are, on a set in RegDB's layout, lengthened to about a quarter of an hour on one core.
title: Every recipe on a short schedule, in RegDB's layout
config: ../../otla/toy.yaml
overrides: [data.name=regdb, "data.size=128,64"]
modes: [visible_to_thermal, thermal_to_visible]
rows:
  - {name: untrained, overrides: [labeler.name=truth, train.epochs=0]}
  - {name: OTLA with SpCL, overrides: &otla [labeler.epochs=6, labeler.steps=50, train.steps=70]}
  - {name: OTLA with HCD, config: ../../hcd/toy.yaml, overrides: *otla}
  - {name: OTLA with MMT, config: ../../mmt/toy.yaml, overrides: [labeler.steps=50, train.steps=70]}
  - {name: OTLA supervised, overrides: [labeler.name=truth, assigner.name=truth, train.steps=70]}
  - {name: supervised baseline, config: ../../supervised/toy.yaml, overrides: [train.steps=55]}
  - {name: ADCA, config: ../../adca/toy.yaml, overrides: &dual [labeler.steps=45, train.steps=45]}
  - {name: PGM, config: ../../pgm/toy.yaml, overrides: *dual}
  - {name: ASM, config: ../../asm/toy.yaml, overrides: *dual}
  - {name: BMIL, config: ../../bmil/toy.yaml, overrides: [labeler.steps=45, train.steps=23]}
