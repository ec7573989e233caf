"""Saying how long a stage will take, from its first steps."""

import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

from torch import Tensor

from reidkit.training.method import Batch

logger = logging.getLogger(__name__)

TIMED_STEPS = 10
"""Enough that the median passes over those that warm up, compile or record a CUDA graph."""
PATIENCE = 5.0
"""Where steps are slow, three of them that take this many seconds are enough."""


@dataclass
class Estimate:
    """Logs once. Each of the `epochs` that are left takes as long to plan as the first, and then takes its steps."""

    stage: str
    epochs: int
    steps: int
    later_steps: int = 0
    announced: bool = False
    began: float = 0.0
    planning: list[float] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)

    def begin_epoch(self) -> None:
        self.began = time.perf_counter()

    def planned(self) -> None:
        self.planning.append(time.perf_counter() - self.began)

    def timing(self, run: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
        def timed(batch: Batch) -> Tensor:
            values = run(batch)
            if not self.announced:
                values.cpu()  # The host waits for the device.
                self.ends.append(time.perf_counter())
                slow = len(self.ends) >= 3 and self.ends[-1] - self.ends[0] > PATIENCE
                if slow or len(self.ends) == min(TIMED_STEPS, self.epochs * self.steps) > 1:
                    self._announce()
            return values

        return timed

    def _announce(self) -> None:
        self.announced = True
        step = statistics.median_low(after - before for before, after in pairwise(self.ends))
        planning = statistics.mean(self.planning)
        left = (self.epochs * self.steps - len(self.ends)) * step + (self.epochs - len(self.planning)) * planning
        later = self.later_steps * (step + planning / self.steps)
        then = f" At this pace the next stage takes about {duration(later)}." if later else ""
        logger.info("%s: about %s left, at %.2g s a step.%s", self.stage, duration(left), step, then)


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
