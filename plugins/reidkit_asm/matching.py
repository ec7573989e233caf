"""Assigners that match clusters one to one, in as many rounds as it takes."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from torch import Tensor

from reidkit import assigners
from reidkit.assigners import LazyScores
from reidkit.clustering.selection import Best, stretches
from reidkit.options import Positive
from reidkit.utils.arrays import Array, evenly, matrix

LOWEST_SCORE = -30.0
"""Log-probabilities can be so low that their costs would drown all others."""
SHORTLIST, PASSES, SAMPLE = 32, 3, 128


class ProgressiveMatching:
    """PGM's matching: the cheapest one-to-one assignment, repeated for the rows that are left over.

    It maps (rows, columns) scores to a column for each row, at the cost exp(-score) (Wu and Ye, CVPR 2023). Beyond
    8,192 x 8,192 scores, it works from a shortlist of each row's best columns, and is approximate.
    """

    blockwise: ClassVar[bool] = True

    def __call__(self, scores: Array | LazyScores) -> Tensor:
        lazy = LazyScores.of(scores)
        targets = torch.full(lazy.shape[:1], -1, device=lazy.device)
        columns = torch.arange(lazy.shape[1], device=lazy.device)
        while len(waiting := (targets < 0).nonzero()[:, 0]):
            rows, matches = _one_to_one(lazy, waiting, columns)
            targets[rows] = matches
        return targets


def _one_to_one(scores: LazyScores, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Pair off these rows and columns until one side runs out."""
    pairs = []
    for _ in range(PASSES):
        if len(rows) * len(columns) > assigners.DENSE_SCORES:
            flipped = len(rows) > len(columns)
            found = _shortlisted(scores.T, columns, rows)[::-1] if flipped else _shortlisted(scores, rows, columns)
            pairs.append(found)
            rows, columns = rows[~torch.isin(rows, found[0])], columns[~torch.isin(columns, found[1])]
    # The rest is usually one small problem. If many rows still want the same columns, it is dealt out into several.
    parts = min(len(rows), len(columns), math.ceil(math.sqrt(len(rows) * len(columns) / assigners.DENSE_SCORES)))
    for part in range(parts):
        down, across = rows[part::parts], columns[part::parts]
        first, second = linear_sum_assignment(_costs(scores.block(down, across)))
        pairs.append((down[torch.from_numpy(first)], across[torch.from_numpy(second)]))
    return torch.cat([first for first, _ in pairs]), torch.cat([second for _, second in pairs])


def _shortlisted(scores: LazyScores, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The cheapest pairs among each row's best columns. A row that would cost the others too much is left out."""
    count, k, lists = len(rows), min(SHORTLIST, len(columns)), []
    numbers = torch.arange(len(columns), device=scores.device)
    parts = [numbers[each.start : each.stop] for each in stretches(range(len(columns)), scores.device)]

    def tile(down: Tensor, part: Tensor) -> Tensor:
        # scipy takes a cost that underflows to zero for no edge.
        return matrix(scores.block(down, columns[part]), "scores").clamp(LOWEST_SCORE, 600).float()

    # Columns are ranked by their lead over their usual score, or a few hubs would fill every list.
    usual = torch.cat([tile(rows[evenly(count, SAMPLE)], part).mean(dim=0) for part in parts])
    for strip in stretches(range(count), scores.device):
        best = Best(len(strip), k, torch.float32, scores.device)
        for part in parts:
            best.offer(tile(rows[strip.start : strip.stop], part).sub_(usual[part]), part)
        lists.append(best.settle())
    leads, listed = (torch.cat(each) for each in zip(*lists, strict=True))
    # A spare column for each row stands for all those off its list, at just over the cost of its dearest.
    costs = _costs(leads + usual[listed])
    costs = np.column_stack([costs, costs.max(axis=1) * (1 + 1e-6)])
    places = np.column_stack([listed.cpu().numpy(), len(columns) + np.arange(count)])
    edges = costs.ravel(), places.ravel().astype(np.int32), np.arange(count + 1, dtype=np.int32) * (k + 1)
    first, second = min_weight_full_bipartite_matching(csr_array(edges, shape=(count, len(columns) + count)))
    real = second < len(columns)
    return rows[torch.from_numpy(first[real])], columns[torch.from_numpy(second[real])]


def _costs(scores: Tensor) -> np.ndarray:
    return (-scores.double().clamp(min=LOWEST_SCORE)).exp().cpu().numpy()


@dataclass(frozen=True)
class AugmentedMatching:
    """ASM's CAM: PGM's matching on the fused similarities of plain and channel-augmented visible clusters.

    The fusion is sigmoid(plain_gain * scores) * sigmoid(augmented_gain * augmented) (Pang et al., ICCV 2025, Eq. 8).
    """

    plain_gain: Positive = 2.0
    augmented_gain: Positive = 1.0
    augmented: ClassVar[bool] = True
    blockwise: ClassVar[bool] = True

    def fuse(self, scores: Array, augmented: Array) -> Tensor:
        plain = torch.sigmoid(self.plain_gain * matrix(scores, "scores"))
        return plain * torch.sigmoid(self.augmented_gain * matrix(augmented, "augmented scores").to(plain))

    def __call__(self, scores: Array | LazyScores, augmented: Array | LazyScores) -> Tensor:
        if not isinstance(scores, LazyScores) and not isinstance(augmented, LazyScores):
            return ProgressiveMatching()(self.fuse(scores, augmented))
        plain, other = LazyScores.of(scores), LazyScores.of(augmented, "augmented scores")
        return ProgressiveMatching()(replace(plain, block=lambda *at: self.fuse(plain.block(*at), other.block(*at))))
