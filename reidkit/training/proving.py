"""Proving a fast path on the machine at hand, before it is trusted."""

import gc
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from reidkit.optim import ScheduledOptimizer
from reidkit.utils.distributed import current_world

logger = logging.getLogger(__name__)

Function = Callable[[Any], Tensor]
LEAST_TOLERANCE, TIMES_THE_NOISE = 0.1, 1.5
"""In bfloat16, rounding alone can change a ResNet-50's gradients by 40% or more, so each trial measures that noise."""


class Snapshot:
    """A copy, on the host, of all that a step may change: a module, its optimiser and the random generators."""

    def __init__(self, module: nn.Module, optimizer: ScheduledOptimizer | None = None) -> None:
        self.module, self.optimizer = module, optimizer
        self.buffers = [(layer, dict(layer._buffers)) for layer in module.modules()]
        self.values = {key: tensor.detach().to("cpu", copy=True) for key, tensor in self._live().items()}
        gpus = {tensor.device for tensor in self._live().values() if tensor.is_cuda}
        generators = [torch.default_generator, *(torch.cuda.default_generators[each.index] for each in gpus)]
        self.draws = [(each, each.get_state()) for each in generators]

    @torch.no_grad()
    def restore(self) -> None:
        for layer, buffers in self.buffers:
            layer._buffers.update(buffers)
        for key, tensor in self._live().items():
            tensor.copy_(self.values[key])
        for generator, state in self.draws:
            generator.set_state(state)
        self.module.zero_grad()

    def errors(self, expected: "Snapshot") -> dict[str, float]:
        """Return the relative errors of the change since this snapshot, against the change that led to `expected`.

        Each kind of tensor has its mean error. A buffer that changes in only one of the two has an error of its own.
        A weight has none: a bias before a batch norm has no gradient but rounding, which may or may not be zero.
        """
        errors = defaultdict(list)
        for key, tensor in self._live().items():
            before, wanted, found = map(_finite, (self.values[key], expected.values[key], tensor.detach().cpu()))
            kind, name = key
            moved = not wanted.equal(before), not found.equal(before)
            if kind == "buffers" and moved[0] != moved[1]:
                errors[f"change to {name}"].append(1.0)
            elif any(moved):
                errors[f"change to the {kind}"].append(_relative_error(found - before, wanted - before))
        return {what: statistics.fmean(each) for what, each in errors.items()}

    def _live(self) -> dict[tuple[str, str], Tensor]:
        kinds = {
            "weights": self.module.named_parameters(),
            "buffers": self.module.named_buffers(),
            "optimiser's state": self.optimizer.state().items() if self.optimizer else (),
        }
        return {(kind, name): tensor for kind, tensors in kinds.items() for name, tensor in tensors}


@dataclass
class Proven:
    """Calls `plain`, until a faster form of it has been shown to do the same. A trial leaves no trace.

    `build` makes the faster form from an earlier call's inputs, and both forms then run on the present ones. That finds
    out a form which is tied to the inputs that it was built from.
    """

    name: str
    plain: Function
    build: Callable[[Any], Function]
    snapshot: Callable[[], Snapshot]
    rounding: float = 0.0
    """The relative error with which it may round where `plain` does not."""
    wait: int = 1
    """The plain calls before the trial."""
    fast: Function | None = None
    failed: bool = False
    earlier: Any = None

    def __call__(self, inputs: Any) -> Tensor:
        if self.fast is None and not self.failed:
            if self.wait:
                self.wait, self.earlier = self.wait - 1, inputs
            else:
                self._try(inputs)
        return (self.fast or self.plain)(inputs)

    def release(self) -> None:
        """Drop the faster form, and with it its memory. It is built and proved again at the next call."""
        self.fast = None

    def _try(self, inputs: Any) -> None:
        before = self.snapshot()
        wanted, after = _finite(self.plain(inputs).cpu()), self.snapshot()
        common = wanted.mean(dim=0) if wanted.ndim > 1 else 0  # What all rows share would hide a mix-up of them.

        def errors(function: Function, inputs: Any) -> dict[str, float]:
            before.restore()
            found = _finite(function(inputs).cpu())
            return {"result": _relative_error(found - common, wanted - common), **before.errors(after)}

        try:
            noise = errors(self.plain, tree_map(self._rounded, inputs))
            found = errors(fast := self.build(self.earlier), inputs)
            wrong = [each for each in found if found[each] > LEAST_TOLERANCE + TIMES_THE_NOISE * noise.get(each, 0)]
            problem = f"its {wrong[0]} is off by {found[wrong[0]]:.0%}" if wrong else None
        except Exception as failure:
            problem = f"{type(failure).__name__}: {failure}".strip().splitlines()[0].split(". ")[0].rstrip(".")
        before.restore()
        world = current_world()
        self.failed = bool(world.total(torch.tensor(float(problem is not None), device=world.device)))
        if self.failed:
            gc.collect()  # A traceback may still hold the failed form, and with it a graph's memory.
            problem = problem or "it failed in another process"
            logger.warning("%s failed its check, so the run goes on without it: %s.", self.name, problem)
        else:
            self.fast = fast
            logger.debug("%s passed its check.", self.name)

    def _rounded(self, values: Tensor) -> Tensor:
        return values + values * torch.randn_like(values) * self.rounding if values.is_floating_point() else values


def _finite(values: Tensor) -> Tensor:
    """An infinity or a NaN then equals its like, and is far from any number."""
    return values.float().nan_to_num(1e9, 1e9, -1e9)


def _relative_error(found: Tensor, wanted: Tensor) -> float:
    """0 for equal tensors, 1 if either is zero, and about 1.4 for unrelated ones."""
    return float((found - wanted).norm() / found.norm().maximum(wanted.norm()).clamp(min=1e-30))
