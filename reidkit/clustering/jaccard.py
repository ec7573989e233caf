"""The Jaccard distance between k-reciprocal vectors, kept only where it is small."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.clustering.neighbours import Backend
from reidkit.clustering.reciprocal import SparseRows, Variant, reciprocal_vectors, table_height
from reidkit.clustering.streaming import Device, UnitRows
from reidkit.clustering.twins import first_twins
from reidkit.errors import UsageError
from reidkit.utils.arrays import Array, block_elements, expand_ranges, places_above, stable_sort

RUN = 16
"""A column's entries are fetched so many at a time, which costs little more than fetching one."""
SCAN_RATIO = 16
"""Scanning so many cells of a table costs as much as looking one up."""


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
    device: Device = None,
) -> Graph:
    """Return the pairs of (N, width) features whose k-reciprocal Jaccard distance is at most `eps`.

    The distance is that of Zhong et al., CVPR 2017. `k1` is the size of the reciprocal neighbourhood, and `k2` that of
    the local query expansion. The features may be in float16 or on the host: they pass through `device` in tiles,
    and the graph is made there.
    """
    if not 0 <= eps < 1:
        raise UsageError(f"eps must be at least 0 and below 1, since Jaccard distances end at 1. Here eps={eps}.")
    vectors, _ = reciprocal_vectors(UnitRows(features, device), k1, k2, variant, neighbours)
    return graph_of(vectors, eps)


def graph_of(vectors: SparseRows, eps: float) -> Graph:
    """Return the pairs of k-reciprocal vectors whose Jaccard distance is at most `eps`."""
    pieces, twins = [], first_twins(vectors)
    # A little under the overlap at which the distance is eps, so that rounding loses no pair.
    floor = max(0, 2 * (1 - eps) / (2 - eps) - 1e-5)
    for first, second, distances in distinct_pairs(vectors, twins, floor):
        kept = (distances <= eps).nonzero()[:, 0]
        pieces.append((first[kept], second[kept], distances[kept]))
    first, second, distances = (torch.cat(piece) for piece in zip(*pieces, strict=True))
    return Graph(vectors.size, eps, first, second, distances, twins)


def distinct_pairs(vectors: SparseRows, twins: Tensor, floor: float = 0) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """`close_pairs`, with each crowd of twins reduced to its first row, which is also paired with itself."""
    copies = twins.bincount(minlength=vectors.size)
    crowds = (copies > 1).nonzero()[:, 0]
    if len(crowds):
        vectors = vectors.select(vectors.shared() & (copies > 0)[vectors.rows])
        overlap = vectors.values.new_zeros(vectors.size).index_add_(0, vectors.rows, vectors.values)
        yield crowds, crowds, _distance(overlap[crowds])
    yield from close_pairs(vectors, vectors.size, floor)


def close_pairs(vectors: SparseRows, stop: int, floor: float = 0) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Block by block, the pairs `first < second` whose overlap is above `floor`, and their distances.

    Pairs with no overlap are at 1. Only rows before `stop` come first in a pair.
    """
    run_rows, run_values, starts, lengths = _column_runs(vectors)
    offsets = vectors.offsets()
    work_before = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])[offsets].cpu()
    entry_before = offsets.tolist()

    # A dense table adds up each block's overlaps.
    size, budget = vectors.size, block_elements(starts.device) // (8 * RUN)
    height, least = min(stop, table_height(size)), vectors.values.new_full((), floor)
    totals, claims = vectors.values.new_zeros(height * size), starts.new_empty(height * size, dtype=torch.int32)
    row = 0
    while row < stop:
        affordable = int(torch.searchsorted(work_before, work_before[row] + budget)) - 1
        end = max(row + 1, min(stop, affordable, row + height))
        own, table = slice(entry_before[row], entry_before[end]), totals[: (end - row) * size]
        owners, runs = expand_ranges(starts[own], lengths[own])
        bases, values = (vectors.rows[own] - row) * size, vectors.values[own]
        cells = run_rows.index_select(0, runs).add_(bases.index_select(0, owners)[:, None]).flatten()
        shared = run_values.index_select(0, runs).clamp_(max=values.index_select(0, owners)[:, None])
        table.scatter_add_(0, cells, shared.flatten())
        if len(table) < SCAN_RATIO * len(cells):
            cells = places_above(table, least)
            overlap = table.index_select(0, cells)
            table.zero_()
        else:
            # Only the touched cells are read and cleared, or time would be N x N. Of the entries in one cell,
            # exactly one finds its own number there.
            numbers = torch.arange(len(cells), dtype=torch.int32, device=cells.device)
            cells = cells[claims.scatter_(0, cells, numbers).index_select(0, cells) == numbers]
            overlap = table.index_select(0, cells)
            table.index_fill_(0, cells, 0)
        first, second = row + cells // size, cells % size
        kept = ((first < second) & (overlap > floor)).nonzero()[:, 0]
        yield first[kept], second[kept], _distance(overlap[kept])
        row = end


def _column_runs(vectors: SparseRows) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows and the values of each column, in (runs, RUN) arrays that are padded with zeros.

    Then, for each entry, the first of the runs that hold the later rows of its column, and their number.
    """
    order, counts = stable_sort(vectors.columns), vectors.columns.bincount(minlength=vectors.size)
    runs = (counts + RUN - 1) // RUN
    ends = runs.cumsum(0)
    places = torch.empty_like(order).scatter_(0, order, expand_ranges(RUN * (ends - runs), counts)[1])
    rows, values = (
        each.new_zeros(RUN * int(ends[-1])).scatter_(0, places, each).view(-1, RUN)
        for each in (vectors.rows, vectors.values)
    )
    starts = (places + 1) // RUN
    return rows, values, starts, ends.index_select(0, vectors.columns) - starts


def _distance(overlap: Tensor) -> Tensor:
    return (1 - overlap / (2 - overlap)).clamp(min=0)
