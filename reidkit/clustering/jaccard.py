"""The Jaccard distance between k-reciprocal vectors, kept only where it is small."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.arrays import Array, block_elements, unit_rows
from reidkit.clustering.neighbours import Backend
from reidkit.clustering.reciprocal import SparseRows, Variant, expand_ranges, reciprocal_vectors
from reidkit.errors import UsageError


class Graph(NamedTuple):
    """Every pair `first < second` whose distance is at most `eps`. It serves any smaller eps too."""

    size: int
    eps: float
    first: Tensor
    second: Tensor
    distances: Tensor


def jaccard_graph(
    features: Array,
    *,
    k1: int = 30,
    k2: int = 6,
    eps: float = 0.6,
    variant: Variant = "cluster",
    neighbours: Backend = "exact",
) -> Graph:
    if not 0 <= eps < 1:
        raise UsageError(f"eps must be at least 0 and below 1, since Jaccard distances end at 1. Here eps={eps}.")
    vectors, _ = reciprocal_vectors(unit_rows(features), k1, k2, variant, neighbours)
    return graph_of(vectors, eps)


def graph_of(vectors: SparseRows, eps: float) -> Graph:
    # The bound on the overlap is a hair loose, so that the distance itself decides at the boundary.
    bound = 2 * (1 - eps) / (2 - eps) * (1 - 1e-5)
    pieces = []
    for block, overlap in overlaps(vectors, vectors.size):
        first, second = (overlap >= bound).nonzero(as_tuple=True)
        distances = jaccard_distance(overlap[first, second])
        close = distances <= eps
        pieces.append((first[close] + block.start, second[close] + block.start, distances[close]))
    return Graph(vectors.size, eps, *(torch.cat(piece) for piece in zip(*pieces, strict=True)))


def jaccard_distance(overlap: Tensor) -> Tensor:
    return (1 - overlap / (2 - overlap)).clamp(min=0)


def overlaps(vectors: SparseRows, stop: int) -> Iterator[tuple[slice, Tensor]]:
    """For blocks of the rows before `stop`: the sum of minima with each later row.

    Column c of a block is row `block.start + c`. Entries on and below the diagonal are 0.
    """
    columns, order = vectors.columns.sort(stable=True)
    column_rows, column_values = vectors.rows[order], vectors.values[order]
    # Each entry meets only those after it in its column, which are the later rows.
    starts = torch.empty_like(order).scatter_(0, order, torch.arange(1, len(order) + 1, device=order.device))
    lengths = torch.searchsorted(columns, vectors.columns, right=True) - starts
    offsets = vectors.offsets()
    work_before = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])[offsets].cpu()
    entry_before = offsets.tolist()

    row, budget = 0, block_elements(order.device)
    while row < stop:
        width = vectors.size - row
        affordable = int(torch.searchsorted(work_before, work_before[row] + budget // 4)) - 1
        end = max(row + 1, min(stop, affordable, row + budget // width))
        own = slice(entry_before[row], entry_before[end])
        owners, partners = expand_ranges(starts[own], lengths[own])
        cells = ((vectors.rows[own] - row) * width - row).index_select(0, owners)
        cells += column_rows.index_select(0, partners)
        shared = torch.minimum(vectors.values[own].index_select(0, owners), column_values.index_select(0, partners))
        yield slice(row, end), shared.new_zeros((end - row) * width).scatter_add_(0, cells, shared).view(-1, width)
        row = end
