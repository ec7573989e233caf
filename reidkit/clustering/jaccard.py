"""The Jaccard distance between k-reciprocal vectors, kept only where it is small."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.clustering.neighbours import Backend
from reidkit.clustering.reciprocal import SparseRows, Variant, reciprocal_vectors
from reidkit.clustering.twins import first_twins
from reidkit.errors import UsageError
from reidkit.utils.arrays import Array, block_elements, expand_ranges, unit_rows


class Graph(NamedTuple):
    """Every pair `first < second` whose distance is at most `eps`. It serves any smaller eps too.

    A crowd of identical samples would have N x N pairs, so its first sample stands for them all. That sample's pair
    with itself holds the distance between any two of them.
    """

    size: int
    eps: float
    first: Tensor
    second: Tensor
    distances: Tensor
    twins: Tensor | None = None
    """(N,): the sample that stands for each one. None means that each stands for itself."""


def jaccard_graph(
    features: Array,
    *,
    k1: int = 30,
    k2: int = 6,
    eps: float = 0.6,
    variant: Variant = "cluster",
    neighbours: Backend = "exact",
) -> Graph:
    """Return the pairs of (N, width) features whose k-reciprocal Jaccard distance is at most `eps`.

    The distance is that of Zhong et al., CVPR 2017. `k1` is the size of the reciprocal neighbourhood, and `k2` that of
    the local query expansion.
    """
    if not 0 <= eps < 1:
        raise UsageError(f"eps must be at least 0 and below 1, since Jaccard distances end at 1. Here eps={eps}.")
    vectors, _ = reciprocal_vectors(unit_rows(features), k1, k2, variant, neighbours)
    return graph_of(vectors, eps)


def graph_of(vectors: SparseRows, eps: float) -> Graph:
    """Return the pairs of k-reciprocal vectors whose Jaccard distance is at most `eps`."""
    pieces, twins = [], first_twins(vectors)
    for first, second, distances in distinct_pairs(vectors, twins):
        kept = (distances <= eps).nonzero()[:, 0]
        pieces.append((first[kept], second[kept], distances[kept]))
    first, second, distances = (torch.cat(piece) for piece in zip(*pieces, strict=True))
    return Graph(vectors.size, eps, first, second, distances, twins)


def distinct_pairs(vectors: SparseRows, twins: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """`close_pairs`, with each crowd of twins reduced to its first row, which is also paired with itself."""
    copies = twins.bincount(minlength=vectors.size)
    crowds = (copies > 1).nonzero()[:, 0]
    if len(crowds):
        vectors = vectors.select(vectors.shared() & (copies > 0)[vectors.rows])
        overlap = vectors.values.new_zeros(vectors.size).index_add_(0, vectors.rows, vectors.values)
        yield crowds, crowds, _distance(overlap[crowds])
    yield from close_pairs(vectors, vectors.size)


def close_pairs(vectors: SparseRows, stop: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Block by block, the pairs `first < second` that share a column, and their distances. All others are at 1.

    Only rows before `stop` come first in a pair.
    """
    order = vectors.columns.argsort(stable=True)
    column_rows, column_values = vectors.rows[order], vectors.values[order]
    # Each entry meets only those after it in its column, which are the later rows.
    starts = torch.empty_like(order).scatter_(0, order, torch.arange(1, len(order) + 1, device=order.device))
    lengths = vectors.columns.bincount().cumsum(0)[vectors.columns] - starts
    offsets = vectors.offsets()
    work_before = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])[offsets].cpu()
    entry_before = offsets.tolist()

    # A dense table adds up each block's overlaps. Only its touched cells are read and cleared, or time would be N x N.
    size, budget = vectors.size, block_elements(order.device) // 4
    height = max(1, min(stop, block_elements() // size))
    totals, claims = vectors.values.new_zeros(height * size), order.new_empty(height * size)
    row = 0
    while row < stop:
        affordable = int(torch.searchsorted(work_before, work_before[row] + budget)) - 1
        end = max(row + 1, min(stop, affordable, row + height))
        own = slice(entry_before[row], entry_before[end])
        owners, partners = expand_ranges(starts[own], lengths[own])
        cells = ((vectors.rows[own] - row) * size).index_select(0, owners) + column_rows.index_select(0, partners)
        shared = torch.minimum(vectors.values[own].index_select(0, owners), column_values.index_select(0, partners))
        totals.scatter_add_(0, cells, shared)
        # Of the entries in one cell, exactly one finds its own number there.
        numbers = torch.arange(len(cells), device=cells.device)
        cells = cells[claims.scatter_(0, cells, numbers).index_select(0, cells) == numbers]
        overlap = totals.index_select(0, cells)
        totals.index_fill_(0, cells, 0)
        yield row + cells // size, cells % size, _distance(overlap)
        row = end


def _distance(overlap: Tensor) -> Tensor:
    return (1 - overlap / (2 - overlap)).clamp(min=0)
