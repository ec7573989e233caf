"""Saving memory by computing activations again in the backward pass (Chen et al., 2016).

The gradients and the running statistics stay those of the plain pass.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from reidkit.models.batch_norm import GroupedBatchNorm


class Saving(NamedTuple):
    """What a pass computes again. Each of the two costs one more forward pass."""

    groups: bool = False
    """Whether it takes one batch-norm group at a time, and keeps only each group's images."""
    blocks: bool = False
    """Whether it keeps only the input of each of the backbone's blocks."""


@dataclass(frozen=True)
class Budget:
    """How many images' activations the device has room for, in one pass with gradients."""

    whole: int
    by_block: int
    separable: bool
    """Whether groups may go in turn. Random layers would draw otherwise, and an unknown norm would see other rows."""

    def saving(self, groups: Sequence[int]) -> Saving:
        """Return the cheapest way to pass batch-norm groups of these sizes, or the smallest if none has room."""
        apart = self.separable and len(groups) > 1
        if sum(groups) <= self.whole:
            return Saving()
        if apart and max(groups) <= self.whole:
            return Saving(groups=True)
        return Saving(groups=apart and sum(groups) > self.by_block, blocks=True)


@dataclass
class Switch:
    on: bool = False


class Recomputation:
    """Calls functions of a network so that they keep only their inputs, and run again in the backward pass.

    `settings` are the objects that tell its layers of the current pass. A later pass may have changed them by then.
    """

    def __init__(self, settings: Sequence[object]) -> None:
        self.by_block = Switch()
        self.settings = [*settings, self.by_block]

    def __call__(self, network: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            # The compiler traces the function once, and repeats only its arithmetic.
            return checkpoint(function, *inputs, use_reentrant=False)
        then, repeated = [vars(each).copy() for each in self.settings], False

        def run(*inputs: Any) -> Any:
            if not repeated:
                return function(*inputs)
            now = [vars(each).copy() for each in self.settings]
            try:
                self._set(then)
                with statistics_still(network):
                    return function(*inputs)
            finally:
                self._set(now)

        output, repeated = checkpoint(run, *inputs, use_reentrant=False), True
        return output

    def reach(self, blocks: Sequence[Any]) -> None:
        """Let these blocks be computed again whenever `by_block` is on. Their tensors keep their names."""
        for block in blocks:
            if not hasattr(block, "recomputation"):
                block.__class__ = _recomputed(block.__class__)
            block.recomputation = self

    def _set(self, values: Sequence[dict[str, Any]]) -> None:
        for each, value in zip(self.settings, values, strict=True):
            vars(each).update(value)


@contextmanager
def statistics_still(network: nn.Module, still: bool = True) -> Iterator[None]:
    """With no momentum, batch norms run the same kernels and leave their running statistics as they are."""
    norms: list[Any] = [each for each in network.modules() if still and isinstance(each, GroupedBatchNorm | _BatchNorm)]
    momenta = [each.momentum for each in norms]
    for each in norms:
        each.momentum = 0.0
    try:
        yield
    finally:
        for each, momentum in zip(norms, momenta, strict=True):
            each.momentum = momentum


@functools.cache
def _recomputed(kind: Any) -> type:
    """A subclass, as in torch's parametrisations. A wrapper would rename the block's tensors."""

    def forward(block: Any, *inputs: Any, **options: Any) -> Any:
        if not (block.recomputation.by_block.on and torch.is_grad_enabled()):
            return kind.forward(block, *inputs, **options)
        return block.recomputation(block, lambda *inputs: kind.forward(block, *inputs, **options), *inputs)

    return type(kind.__name__, (kind,), {"forward": forward})
