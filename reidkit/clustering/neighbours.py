"""Nearest neighbours: exact, tile by tile, or from faiss."""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from reidkit.clustering.approximate import REFINEMENTS, approximate_search, least_similarities, refine
from reidkit.errors import UsageError, suggest
from reidkit.utils.arrays import Array, block_elements, dot_products, like, stable_topk, unit_rows
from reidkit.utils.distributed import current_world

Backend = Literal["exact", "faiss"]
RUN = 16


class Neighbours(NamedTuple):
    """The k nearest neighbours of each of N rows, with their distances."""

    indices: Tensor
    """(N, k): each row itself, then the others from nearest to farthest. Ties go to the lower index."""
    distances: Tensor
    """(N, k): squared Euclidean."""
    farthest: Tensor
    """(N,): the squared distance to the farthest of all rows."""


def nearest_neighbours(features: Array, k: int, among: slice = slice(None), backend: Backend = "exact") -> Neighbours:
    """The `k` nearest of each row by cosine, among a stretch of the rows, or the whole stretch if it is shorter.

    The result holds the same kind of array as `features`.
    """
    if backend not in get_args(Backend):
        raise UsageError(f"Unknown source of neighbours '{backend}'. {suggest(backend, get_args(Backend))}")
    if k < 1:
        raise UsageError(f"k must be at least 1, not {k}.")
    columns = range(len(features))[among]
    rows, search = current_world().share(len(features)), _exact if backend == "exact" else _approximate
    own = search(unit_rows(features), min(k, len(columns)), rows, columns)
    indices, similarities, least = (_with_other_shares(each, rows, len(features)) for each in own)
    return Neighbours(
        *(like(features, each) for each in (indices, squared_distance(similarities), squared_distance(least)))
    )


def squared_distance(similarity: Tensor) -> Tensor:
    return (2 - 2 * similarity).clamp(min=0)


def _exact(features: Tensor, k: int, rows: range, columns: range) -> tuple[Tensor, Tensor, Tensor]:
    """For the rows: the nearest columns, their similarities, and the least similarity."""
    count, side = len(rows), math.isqrt(block_elements(features.device))
    indices = features.new_zeros((count, k), dtype=torch.long)
    best, least = features.new_full((count, k), -torch.inf), features.new_full((count,), torch.inf)

    def offer(tile: Tensor, row: int, column: int) -> None:
        """Tiles must come from left to right, so that ties stay with the lower index."""
        own = slice(row - rows.start, row - rows.start + len(tile))
        least[own] = least[own].minimum(tile.amin(dim=1))
        tile.diagonal(row - column).fill_(torch.inf)
        chosen = _contenders(tile, best[own, -1:], k)
        values, order = torch.cat([best[own], tile.gather(1, chosen)], dim=1).sort(dim=1, descending=True, stable=True)
        best[own], indices[own] = values[:, :k], torch.cat([indices[own], column + chosen], 1).gather(1, order[:, :k])

    # A tile serves its mirror image too, which halves the arithmetic.
    mirrored = rows == columns
    for row in rows[::side]:
        for column in range(row if mirrored else columns.start, columns.stop, side):
            tile = dot_products(features[row : rows.stop][:side], features[column : columns.stop][:side])
            offer(tile, row, column)
            if mirrored and column > row:
                offer(tile.T, column, row)
    return indices, best, least


def _contenders(tile: Tensor, worst: Tensor, k: int) -> Tensor:
    """Each row's best columns, at least as far down as those that beat its `worst`.

    Few do once a row has seen some tiles, and a maximum over runs of columns finds them far faster than topk.
    """
    if tile.shape[1] % RUN:
        return stable_topk(tile, k)
    # Reduced in the order of memory, also when the tile is a transposed one.
    peaks = tile.unflatten(1, (-1, RUN)).amax(2) if tile.is_contiguous() else tile.T.unflatten(0, (-1, RUN)).amax(1).T
    runs = stable_topk(peaks, _most_above(peaks, worst, k)).sort(dim=1).values
    columns = (RUN * runs[:, :, None] + torch.arange(RUN, device=tile.device)).flatten(1)
    values = tile.gather(1, columns)
    return columns.gather(1, stable_topk(values, _most_above(values, worst, k)))


def _most_above(values: Tensor, worst: Tensor, k: int) -> int:
    return max(1, min(k, int((values > worst).sum(dim=1).max())))


def _approximate(features: Tensor, k: int, rows: range, columns: range) -> tuple[Tensor, Tensor, Tensor]:
    queries, entries = features[rows.start : rows.stop], features[columns.start : columns.stop]
    indices = columns.start + approximate_search(queries, entries, k)
    for _ in range(REFINEMENTS):
        indices, similarities = refine(features, _with_other_shares(indices, rows, len(features)), rows, columns)
    return indices, similarities, least_similarities(queries, entries)


def _with_other_shares(own: Tensor, rows: range, count: int) -> Tensor:
    whole = own.new_empty(count, *own.shape[1:])
    whole[rows.start : rows.stop] = own
    current_world().complete_(whole, rows)
    return whole
