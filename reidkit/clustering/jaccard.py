"""The Jaccard distance between k-reciprocal vectors, kept only where it is small."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.arrays import Array, block_elements, expand_ranges, unit_rows
from reidkit.clustering.neighbours import Backend
from reidkit.clustering.reciprocal import SparseRows, Variant, reciprocal_vectors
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
    pieces = []
    for first, second, distances in close_pairs(vectors, vectors.size):
        kept = (distances <= eps).nonzero()[:, 0]
        pieces.append((first[kept], second[kept], distances[kept]))
    return Graph(vectors.size, eps, *(torch.cat(piece) for piece in zip(*pieces, strict=True)))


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
        yield row + cells // size, cells % size, (1 - overlap / (2 - overlap)).clamp(min=0)
        row = end
