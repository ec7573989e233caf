"""Memory banks. A loss only reads its bank; the write is a separate call, made after the backward pass."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

UpdateRule = Literal["each", "hard", "mean"]
"""What a cluster's row moves towards: each of its samples in turn, the least similar one, or their mean."""


class ClusterMemory(nn.Module):
    """One row for each cluster (Dai et al., Cluster Contrast, ACCV 2022).

    The bank has `capacity` rows and a mask of those in use, so its shape outlives any number of clusters.
    """

    def __init__(
        self, capacity: int, width: int, *, temperature: float = 0.05, momentum: float = 0.1, rule: UpdateRule = "each"
    ) -> None:
        super().__init__()
        self.temperature, self.momentum, self.rule = temperature, momentum, rule
        self.bank = nn.Buffer(torch.zeros(capacity, width))
        self.active = nn.Buffer(torch.zeros(capacity, dtype=torch.bool))

    @torch.no_grad()
    def reset(self, centroids: Tensor) -> None:
        self.bank.zero_()[: len(centroids)] = centroids
        self.active.zero_()[: len(centroids)] = True

    def logits(self, features: Tensor) -> Tensor:
        return (F.normalize(features, dim=1) @ self.bank.T / self.temperature).masked_fill(~self.active, -torch.inf)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(features), labels)

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        features = F.normalize(features, dim=1)
        if self.rule == "each":
            write_in_order(self.bank, labels, features, self.momentum)
        elif self.rule == "hard":
            write_once(self.bank, labels, least_similar(self.bank, labels, features), self.momentum)
        else:
            same = (labels[:, None] == labels).to(features.dtype)
            write_once(self.bank, labels, same @ features / same.sum(dim=1, keepdim=True), self.momentum)


class HybridMemory(nn.Module):
    """One row for each image, read through the mean of each label's rows (Ge et al., SpCL, NeurIPS 2020).

    Features are unit rows. Labels lie in range(size), and may have gaps.
    """

    def __init__(self, size: int, width: int, *, temperature: float = 0.05, momentum: float = 0.2) -> None:
        super().__init__()
        self.temperature, self.momentum = temperature, momentum
        self.bank = nn.Buffer(torch.zeros(size, width))
        self.labels = nn.Buffer(torch.arange(size))

    def forward(self, features: Tensor, rows: Tensor) -> Tensor:
        # The similarity to a mean is the mean of the similarities, and those are far fewer numbers to add.
        similarities = self.bank @ features.T / self.temperature
        totals = torch.zeros_like(similarities).index_add(0, self.labels, similarities)
        sizes = torch.zeros_like(self.labels).index_add(0, self.labels, torch.ones_like(self.labels))
        logits = (totals.T / sizes.clamp(min=1)).masked_fill(sizes == 0, -torch.inf)
        probability = logits.softmax(dim=1).gather(1, self.labels[rows, None])
        # The floor is part of the method: it silences hopeless samples.
        return -(probability + 1e-6).log().mean()

    @torch.no_grad()
    def update(self, features: Tensor, rows: Tensor) -> None:
        write_in_order(self.bank, rows, features, self.momentum)


def least_similar(bank: Tensor, rows: Tensor, features: Tensor) -> Tensor:
    """For each sample, the feature in the batch that shares its row and is least like that row."""
    similarity = (features * bank[rows]).sum(dim=1)
    return features[torch.where(rows[:, None] == rows, similarity, torch.inf).argmin(dim=1)]


def write_once(bank: Tensor, rows: Tensor, features: Tensor, momentum: float) -> None:
    """One write for each row. Samples that share a row must bring the same feature."""
    bank[rows] = F.normalize(features.lerp(bank[rows], momentum), dim=1)


def write_in_order(bank: Tensor, rows: Tensor, features: Tensor, momentum: float) -> None:
    """The result of writing one sample at a time, in rounds that each write every row once."""
    same = rows[:, None] == rows
    writes_after = same.triu(diagonal=1).sum(dim=1)
    rounds = torch.arange(min(len(rows), _writes_remembered(momentum)), device=rows.device).flip(0)
    due, writers = (same & (writes_after == rounds[:, None, None])).max(dim=2)
    state = bank[rows]
    for writing, writer in zip(due, writers, strict=True):
        state = torch.where(writing[:, None], F.normalize(features[writer].lerp(state, momentum), dim=1), state)
    bank[rows] = state


def _writes_remembered(momentum: float) -> int:
    """How many of a row's latest writes still show in float32, which bounds the rounds without reading the batch.

    A write of unit vectors shrinks any earlier difference by at least m / (1 - 2m).
    """
    if momentum >= 1 / 3:
        return 2**31
    return math.ceil(math.log(1e-8) / math.log(max(momentum, 1e-9) / (1 - 2 * momentum)))
