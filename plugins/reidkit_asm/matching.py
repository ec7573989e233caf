"""Assigners that match clusters one to one, in as many rounds as it takes."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from reidkit.options import Positive
from reidkit.utils.arrays import Array, matrix

LOWEST_SCORE = -30.0
"""Log-probabilities can be so low that their costs would drown all others."""


class ProgressiveMatching:
    """PGM's matching: the cheapest one-to-one assignment, repeated for the rows that are left over.

    It maps (rows, columns) scores to a column for each row, at the cost exp(-score) (Wu and Ye, CVPR 2023).
    """

    def __call__(self, scores: Array) -> Tensor:
        similarity = matrix(scores, "scores")
        costs = (-similarity.double().clamp(min=LOWEST_SCORE)).exp().cpu().numpy()
        targets = np.full(len(costs), -1)
        while len(waiting := np.flatnonzero(targets < 0)):
            rows, columns = linear_sum_assignment(costs[waiting])
            targets[waiting[rows]] = columns
        return torch.from_numpy(targets).to(similarity.device)


@dataclass(frozen=True)
class AugmentedMatching:
    """ASM's CAM: PGM's matching on the fused similarities of plain and channel-augmented visible clusters.

    The fusion is sigmoid(plain_gain * scores) * sigmoid(augmented_gain * augmented) (Pang et al., ICCV 2025, Eq. 8).
    """

    plain_gain: Positive = 2.0
    augmented_gain: Positive = 1.0
    augmented: ClassVar[bool] = True

    def fuse(self, scores: Array, augmented: Array) -> Tensor:
        plain = torch.sigmoid(self.plain_gain * matrix(scores, "scores"))
        return plain * torch.sigmoid(self.augmented_gain * matrix(augmented, "augmented scores").to(plain))

    def __call__(self, scores: Array, augmented: Array) -> Tensor:
        return ProgressiveMatching()(self.fuse(scores, augmented))
