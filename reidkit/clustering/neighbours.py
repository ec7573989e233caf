"""Exact nearest neighbours, block by block."""

from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.arrays import row_blocks


class Neighbours(NamedTuple):
    indices: Tensor
    """(N, k): each row itself, then the others from nearest to farthest. Ties go to the lower index."""
    distances: Tensor
    """(N, k): squared Euclidean."""
    farthest: Tensor
    """(N,): the squared distance to the farthest of all rows."""


def nearest_neighbours(features: Tensor, k: int, among: slice = slice(None)) -> Neighbours:
    """The `k` nearest of each unit row among a stretch of the rows, or the whole stretch if it is shorter."""
    first, stop, _ = among.indices(len(features))
    count = stop - first
    indices, similarities, least = [], [], []
    for block in row_blocks(len(features), count):
        with torch.autocast(features.device.type, enabled=False):
            similarity = features[block] @ features[among].T
        least.append(similarity.amin(dim=1))
        similarity.diagonal(block.start - first).fill_(torch.inf)
        indices.append(_stable_topk(similarity, min(k, count)))
        similarities.append(similarity.gather(1, indices[-1]))
    return Neighbours(
        first + torch.cat(indices), squared_distance(torch.cat(similarities)), squared_distance(torch.cat(least))
    )


def squared_distance(similarity: Tensor) -> Tensor:
    return (2 - 2 * similarity).clamp(min=0)


def _stable_topk(scores: Tensor, k: int) -> Tensor:
    values, indices = scores.topk(min(k + 1, scores.shape[1]), dim=1)
    # topk breaks ties arbitrarily: order them by index, and sort in full the rare rows tied across the cut.
    by_index, order = indices.sort(dim=1)
    indices = by_index.gather(1, values.gather(1, order).argsort(dim=1, descending=True, stable=True))[:, :k]
    if k < scores.shape[1]:
        tied = values[:, k - 1] == values[:, k]
        indices[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, :k]
    return indices
