"""ASM (Pang et al., ICCV 2025), and its baselines ADCA (Yang et al., ACM MM 2022) and PGM (Wu and Ye, CVPR 2023).

No official ASM code is known. Its soft-label update and its two losses are reconstructions: see projects/asm.
"""

import reidkit
from reidkit.registry import Registry
from reidkit_asm.adca import ADCA
from reidkit_asm.asm import ASM
from reidkit_asm.matching import AugmentedMatching, ProgressiveMatching
from reidkit_asm.pgm import PGM

__all__ = ["ADCA", "ASM", "PGM", "AugmentedMatching", "ProgressiveMatching"]


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("method", "adca", ADCA)
    registry.add("method", "pgm", PGM)
    registry.add("method", "asm", ASM)
    registry.add("assigner", "pgm", ProgressiveMatching)
    registry.add("assigner", "asm", AugmentedMatching)
