"""Approximate neighbours from an inverted file, for sets on which the exact search's N squared is too slow."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.clustering.selection import Best
from reidkit.clustering.streaming import UnitRows
from reidkit.utils.arrays import dot_products, evenly, row_blocks, stable_sort, stable_topk

PROBES = 32
"""How many of the sqrt(N) * 4 cells each row looks in."""
POINTS_PER_CELL, KMEANS_ROUNDS = 40, 4
LARGEST_CELL = 32
"""In mean cells. Only copies crowd a cell beyond this, and its first rows stand for them."""
QUERIES = 2**15
"""So many rows are on the device at once, while the cells pass by."""
REFINEMENTS = 2
FOLLOWED = 11
"""A refinement tries this many neighbours of this many of a row's neighbours."""
FARTHEST_SAMPLE = 2048


def approximate_search(features: UnitRows, k: int, rows: range, columns: range) -> Tensor:
    """Each row's `k` best columns among those in the cells nearest to it (Sivic and Zisserman, ICCV 2003)."""
    centres, cells = _cells(features, columns)
    found = torch.empty(len(rows), k, dtype=torch.long, device=features.device)
    for start in range(0, len(rows), QUERIES):
        queries = features[rows[start : start + QUERIES]]
        best, probes = Best(len(queries), k, features.dtype, features.device), _nearest(queries, centres, PROBES)
        # The nearest cell comes first, since it sets a floor that few rows of the others pass.
        for visited in (probes[:, :1], probes[:, 1:]):
            for members, places in zip(cells, _groups(visited.flatten(), len(cells)), strict=True):
                if len(places):
                    _compare(best, queries, places // visited.shape[1], features, members)
            scores, _ = best.settle()
        found[start : start + QUERIES] = best.columns
        # A row whose cells hold fewer than k is compared with every column.
        if len(short := scores[:, -1].isneginf().nonzero()[:, 0]):
            best, lacking = Best(len(short), k, features.dtype, features.device), queries[short]
            for members in torch.arange(columns.start, columns.stop, device=features.device).split(QUERIES):
                _compare(best, lacking, best.rows, features, members)
            found[start + short] = best.settle()[1]
    return found


def _cells(features: UnitRows, columns: range) -> tuple[Tensor, list[Tensor]]:
    """The centres that spherical k-means finds on a sample of the columns, and the columns nearest to each."""
    count = max(1, min(4 * math.isqrt(len(columns)), len(columns) // POINTS_PER_CELL))
    sample = columns.start + evenly(len(columns), count * POINTS_PER_CELL).to(features.device)
    centres = features[sample[evenly(len(sample), count)]]
    for _ in range(KMEANS_ROUNDS):
        sums = torch.zeros_like(centres)
        for block in row_blocks(len(sample), features.width):
            points = features[sample[block]]
            sums.index_add_(0, _nearest(points, centres, 1)[:, 0], points)
        centres = F.normalize(sums)
    blocks = row_blocks(len(columns), features.width)
    homes = torch.cat([_nearest(features[columns[block]], centres, 1)[:, 0] for block in blocks])
    used, homes = homes.unique(return_inverse=True)
    most = LARGEST_CELL * len(columns) // count
    return centres[used], [columns.start + members[:most] for members in _groups(homes, len(used))]


def _nearest(points: Tensor, centres: Tensor, k: int) -> Tensor:
    found = torch.empty(len(points), min(k, len(centres)), dtype=torch.long, device=points.device)
    for block in row_blocks(len(points), len(centres), points.device):
        scores = dot_products(points[block], centres)
        found[block] = scores.max(dim=1, keepdim=True).indices if k == 1 else scores.topk(found.shape[1]).indices
    return found


def _groups(labels: Tensor, count: int) -> tuple[Tensor, ...]:
    """The positions of each label."""
    return stable_sort(labels).split(labels.bincount(minlength=count).tolist())


def _compare(best: Best, queries: Tensor, rows: Tensor, features: UnitRows, columns: Tensor) -> None:
    entries = features[columns]
    for block in row_blocks(len(rows), max(len(columns), features.width), features.device):
        best.offer(dot_products(queries.index_select(0, rows[block]), entries), columns, rows[block])


def refine(features: UnitRows, indices: Tensor, rows: range, columns: range) -> tuple[Tensor, Tensor]:
    """For the rows: the best of their neighbours and their neighbours' neighbours, and the similarities.

    A person's images straddle many cells, but are close to each other (Dong et al., WWW 2011).
    """
    k, numbers = indices.shape[1], torch.arange(rows.start, rows.stop, device=features.device)
    best, similarities = indices.new_empty(len(rows), k), indices.new_empty(len(rows), k, dtype=features.dtype)
    for block in row_blocks(len(rows), (k + FOLLOWED**2) * features.width, features.device):
        own = numbers[block, None]
        known = indices[numbers[block]]
        # A row may have lost its own place to copies of itself.
        itself = own.where((own >= columns.start) & (own < columns.stop), known[:, :1])
        tried = torch.cat([itself, known, indices[known[:, :FOLLOWED], :FOLLOWED].flatten(1)], dim=1).sort(dim=1).values
        scores = features[tried.flatten()].unflatten(0, tried.shape).mul_(features[rows[block]][:, None]).sum(dim=2)
        scores.masked_fill_(tried == own, torch.inf)[:, 1:].masked_fill_(tried.diff(dim=1) == 0, -torch.inf)
        order = stable_topk(scores, k)
        best[block], similarities[block] = tried.gather(1, order), scores.gather(1, order)
    return best, similarities


def least_similarities(features: UnitRows, rows: range, columns: range) -> Tensor:
    """The farthest row only scales the distances, so the farthest of an even sample stands in for it."""
    sample = features[columns[:: max(1, len(columns) // FARTHEST_SAMPLE)]]
    least = sample.new_empty(len(rows))
    for block in row_blocks(len(rows), max(sample.shape), features.device):
        least[block] = dot_products(features[rows[block]], sample).amin(dim=1)
    return least
