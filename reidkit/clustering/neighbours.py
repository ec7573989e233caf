"""Nearest neighbours: exact, tile by tile, or from faiss."""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from reidkit.arrays import block_elements, dot_products, row_blocks, stable_topk
from reidkit.clustering.approximate import approximate_search
from reidkit.errors import UsageError, suggest
from reidkit.team import current_team

Backend = Literal["exact", "faiss"]
RUN = 16


class Neighbours(NamedTuple):
    indices: Tensor
    """(N, k): each row itself, then the others from nearest to farthest. Ties go to the lower index."""
    distances: Tensor
    """(N, k): squared Euclidean."""
    farthest: Tensor
    """(N,): the squared distance to the farthest of all rows."""


def nearest_neighbours(features: Tensor, k: int, among: slice = slice(None), backend: Backend = "exact") -> Neighbours:
    """The `k` nearest of each unit row among a stretch of the rows, or the whole stretch if it is shorter."""
    if backend not in get_args(Backend):
        raise UsageError(f"Unknown source of neighbours '{backend}'. {suggest(backend, get_args(Backend))}")
    columns = range(len(features))[among]
    team, search = current_team(), _exact if backend == "exact" else _approximate
    rows, k = team.share(len(features)), min(k, len(columns))
    indices, similarities = (
        features.new_zeros((len(features), k), dtype=torch.long),
        features.new_empty(len(features), k),
    )
    least = features.new_empty(len(features))
    for whole, own in zip((indices, similarities, least), search(features, k, rows, columns), strict=True):
        whole[rows.start : rows.stop] = own
        team.complete_(whole, rows)
    return Neighbours(indices, squared_distance(similarities), squared_distance(least))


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
    if not rows:
        return _exact(features, k, rows, columns)
    queries, entries = features[rows.start : rows.stop], features[columns.start : columns.stop]
    similarities, found = approximate_search(queries, entries, k)
    short = (found < 0).any(dim=1).nonzero()[:, 0]
    for block in row_blocks(len(short), len(entries)):
        similarities[short[block]], found[short[block]] = dot_products(queries[short[block]], entries).topk(k, dim=1)
    # A row may have lost its own place to copies of itself.
    indices, own = found + columns.start, torch.arange(rows.start, rows.stop, device=features.device)
    lost = (own >= columns.start) & (own < columns.stop) & (indices != own[:, None]).all(dim=1)
    indices[:, -1] = own.where(lost, indices[:, -1])
    similarities, order = similarities.masked_fill(indices == own[:, None], torch.inf).sort(
        descending=True, stable=True
    )
    # The farthest row only scales the distances, so the farthest of an even sample stands in for it.
    sample = entries[:: max(1, len(entries) // 2048)]
    least = [dot_products(queries[block], sample).amin(dim=1) for block in row_blocks(len(queries), len(sample))]
    return indices.gather(1, order), similarities, torch.cat(least)
