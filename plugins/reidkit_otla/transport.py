"""Spreading items evenly over classes by entropic optimal transport."""

import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from scipy.sparse import csr_array
from torch import Tensor

from reidkit import UsageError
from reidkit.options import Count, Positive
from reidkit.utils.arrays import Array, as_tensor, places_above, row_blocks

logger = logging.getLogger(__name__)

CHECK_EVERY = 10
LOG_SPREADS = 10.0, 160.0
"""The column scalings are folded into the kernel once their logarithms lie this far apart: at first, and at most."""
LOG_PRECISION = 20.0
"""The kernel leaves out each entry that no scaling within the spread can raise to e ** -20 of the smallest share."""
SPARSE_BELOW = 0.2
"""On a CPU, the share of the kernel's entries under which a sparse matrix is the faster."""


class Transport(NamedTuple):
    """The (images, classes) transport plan, with the iterations that Sinkhorn took and whether it converged."""

    plan: Tensor
    iterations: int
    converged: bool


class Kernel:
    """exp(logs), without the entries below exp(floor). Sharp scores leave few, and so no slow denormal number."""

    def __init__(self, logs: Tensor, log_columns: Tensor, floor: float) -> None:
        """Add `log_columns` to `logs` in place, and take each row's maximum off it, which `peaks` keeps."""
        (items, classes), room = logs.shape, SPARSE_BELOW * logs.numel() if logs.is_cpu else -1
        self.peaks, places = logs.new_empty(items), []
        # Small blocks stay in the cache through all four passes.
        for block in row_blocks(items, 16 * classes if logs.is_cpu else 1, logs.device):
            piece = logs[block].add_(log_columns)
            piece.sub_(torch.amax(piece, dim=1, out=self.peaks[block])[:, None])
            if room >= 0:
                places.append(block.start * classes + places_above(piece, logs.new_full((), floor)))
                room -= len(places[-1])
        self.matrix: Any
        if room >= 0:
            kept = torch.cat(places)
            offsets = torch.searchsorted(kept, classes * torch.arange(items + 1))
            parts = logs.take(kept).exp_().numpy(), (kept % classes).int().numpy(), offsets.int().numpy()
            self.matrix = csr_array(parts, shape=(items, classes))
        else:
            dense = torch.threshold_(logs.clamp(min=floor - 1).exp_(), math.exp(floor), 0)
            # On AMD processors only NumPy's BLAS reaches the memory's speed.
            self.matrix = dense.numpy() if dense.is_cpu else dense
        self.transposed, self.entries = self.matrix.T, self.matrix.nnz if room >= 0 else logs.numel()

    def row_sums(self, columns: Tensor) -> Tensor:
        return _product(self.matrix, columns)

    def column_sums(self, rows: Tensor) -> Tensor:
        return _product(self.transposed, rows)

    def dense(self, out: Tensor) -> Tensor:
        """A sparse kernel is laid out in `out`."""
        if isinstance(self.matrix, csr_array):
            self.matrix.toarray(out=out.numpy())
            return out
        return torch.as_tensor(self.matrix)


def _product(matrix: Any, vector: Tensor) -> Tensor:
    return torch.from_numpy(matrix @ vector.numpy()) if vector.is_cpu else matrix @ vector


def sinkhorn(
    log_kernel: Array, class_shares: Array | None = None, *, tolerance: float = 0.1, max_iterations: int = 5000
) -> Transport:
    """Scale exp(log_kernel) until its rows sum to 1/n and its columns to `class_shares`, equal by default.

    Large scalings are folded into the logarithms, so nothing underflows, and the kernel is truncated (Schmitzer, SIAM
    J. Sci. Comput. 2019). An iteration is two matrix-vector products. Every tenth one stops if the row scalings'
    summed relative change is at most `tolerance`.
    """
    logs = as_tensor(log_kernel).to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    (items, classes), highest = logs.shape, logs.amax(dim=0)
    if highest.isnan().any() or highest.isposinf().any():
        raise UsageError("Optimal transport was given scores that are NaN or infinite.")
    if highest.isneginf().any() or logs.amax(dim=1).isneginf().any():
        raise UsageError("Optimal transport was given an item or a class whose every score is -inf.")
    shares = logs.new_ones(classes) if class_shares is None else as_tensor(class_shares).to(logs)
    if shares.shape != (classes,) or not (shares.isfinite() & (shares > 0)).all():
        raise UsageError(f"class_shares must be {classes} positive numbers.")
    shares = shares / shares.sum()

    spread, negligible = LOG_SPREADS[0], max(-400, float(shares.min().log()) - LOG_PRECISION)
    kernel = Kernel(logs, -highest, negligible - spread)
    rows, iterations, converged = kernel.peaks.exp() / items, 0, False
    while not converged and iterations < max(1, max_iterations):
        columns = shares / kernel.column_sums(rows)
        least, most = columns.aminmax()
        if most > least * math.exp(spread):
            # While the kernel is nearly empty, more entries cost less than making it again does.
            spread = min(2 * spread, LOG_SPREADS[1]) if kernel.entries < 4 * (items + classes) else spread
            kernel = Kernel(logs, columns.log(), negligible - spread)
            rows, columns = rows * kernel.peaks.exp(), torch.ones_like(columns)
        previous, rows = rows, kernel.row_sums(columns).mul_(items).reciprocal_()
        converged = iterations % CHECK_EVERY == 0 and bool((previous / rows - 1).abs().sum() <= tolerance)
        iterations += 1
    return Transport(kernel.dense(logs).mul_(rows[:, None]).mul_(columns), iterations, converged)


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
