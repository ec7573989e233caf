"""Spreading items evenly over classes by entropic optimal transport."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from reidkit import UsageError
from reidkit.options import Count, Positive
from reidkit.utils.arrays import Array, as_tensor, widened

logger = logging.getLogger(__name__)

CHECK_EVERY = 10
ABSORB_ABOVE = 100.0
"""The size of a log scaling at which it is folded into the kernel."""
NEGLIGIBLE = -500.0
"""Log masses below this become zero, since denormal numbers are slow."""


class Transport(NamedTuple):
    """The (images, classes) transport plan, with the iterations that Sinkhorn took and whether it converged."""

    plan: Tensor
    iterations: int
    converged: bool


def sinkhorn(
    log_kernel: Array, class_shares: Array | None = None, *, tolerance: float = 0.1, max_iterations: int = 5000
) -> Transport:
    """Scale exp(log_kernel) until its rows sum to 1/n and its columns to `class_shares`, equal by default.

    The potentials stay in the log domain, so nothing underflows. Between refreshes of the kernel, an iteration is
    two matrix-vector products on top of them. Every tenth one stops if the row scalings' summed relative change
    is at most `tolerance`.
    """
    log_kernel = widened(log_kernel).double()
    if log_kernel.isnan().any() or log_kernel.isposinf().any():
        raise UsageError("Optimal transport was given scores that are NaN or infinite.")
    possible = log_kernel.isfinite()
    if not (possible.any(dim=0).all() and possible.any(dim=1).all()):
        raise UsageError("Optimal transport was given an item or a class whose every score is -inf.")
    items, classes = log_kernel.shape
    shares = log_kernel.new_ones(classes) if class_shares is None else widened(class_shares).to(log_kernel)
    shares = shares / shares.sum()

    log_rows = log_kernel.new_full((items,), -math.log(items))
    iterations = 0
    while True:
        # One iteration in the log domain gives every row and column its mass back.
        log_columns = shares.log() - (log_kernel + log_rows[:, None]).logsumexp(dim=0)
        previous, log_rows = log_rows, -math.log(items) - (log_kernel + log_columns).logsumexp(dim=1)
        error = (previous - log_rows).expm1().abs().sum()
        log_plan = log_kernel + log_rows[:, None] + log_columns
        kernel = log_plan.masked_fill_(log_plan < NEGLIGIBLE, -torch.inf).exp_()
        rows, columns = torch.ones_like(log_rows), torch.ones_like(log_columns)
        iterations += 1
        while True:
            checking = iterations % CHECK_EVERY == 1
            converged = checking and bool(error <= tolerance)
            if converged or iterations == max_iterations:
                return Transport(rows[:, None] * kernel * columns, iterations, converged)
            if checking and columns.log().abs().max() > ABSORB_ABOVE:
                break
            columns = shares / (rows @ kernel)
            previous, rows = rows, 1 / (items * (kernel @ columns))
            error = (previous / rows - 1).abs().sum()
            iterations += 1
        log_rows += rows.log()


@dataclass(frozen=True)
class OptimalTransport:
    """Optimal transport. It assumes that every item has a class, and that classes are equally large.

    It maps (items, classes) scores to the class that gets most of each item's mass (Wang et al., ECCV 2022).
    """

    sharpness: Positive = 25.0
    """The paper's lambda. The kernel is exp(sharpness * scores), which for log-probabilities is P ** lambda."""
    tolerance: Positive = 0.1
    max_iterations: Count = 5000
    class_shares: tuple[Positive, ...] | None = None
    """The relative sizes of the classes, where they are known to differ."""

    def __call__(self, scores: Array) -> Tensor:
        values = as_tensor(scores).double()
        items, classes = values.shape
        if self.class_shares is not None and len(self.class_shares) != classes:
            raise UsageError(f"class_shares has {len(self.class_shares)} values, and there are {classes} classes.")
        if items < classes:
            logger.warning("Optimal transport has %d items for %d classes, so some classes stay empty.", items, classes)
        shares = None if self.class_shares is None else values.new_tensor(self.class_shares)
        transport = sinkhorn(
            self.sharpness * values, shares, tolerance=self.tolerance, max_iterations=self.max_iterations
        )
        if not transport.converged:
            logger.warning("Sinkhorn had not converged after %d iterations. Using its last plan.", transport.iterations)
        return transport.plan.argmax(dim=1)
