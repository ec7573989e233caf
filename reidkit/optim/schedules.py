"""Schedules, which give each epoch's share of the learning rate. Epochs count from 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from reidkit.options import Fraction, Kind

Schedule = Annotated[Callable[[int, float, Any], float], Kind("schedule")]
"""Maps the epoch, the stage's number of epochs and the optimiser's options to a share. Warm-up comes on top."""


@dataclass(frozen=True)
class StepSchedule:
    """Multiplies the learning rate by the optimiser's `decay` at each of its `milestones`."""

    def __call__(self, epoch: int, epochs: float, options: Any) -> float:
        return options.decay ** sum(epoch >= milestone for milestone in options.milestones)


@dataclass(frozen=True)
class CosineSchedule:
    """Lowers the learning rate along half a cosine after the warm-up (Loshchilov and Hutter, ICLR 2017)."""

    final: Fraction = 0.0
    """The share that it would reach just after the last epoch."""

    def __call__(self, epoch: int, epochs: float, options: Any) -> float:
        progress = max(0, epoch - options.warmup_epochs) / max(1, epochs - options.warmup_epochs)
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2
