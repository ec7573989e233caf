"""Memory banks. A loss only reads its bank; the write is a separate call, made after the backward pass.

A sample with a negative label or row is an outlier, which adds nothing to a loss and writes nothing.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.losses import CrossEntropy, masked_mean
from reidkit.utils.arrays import Array, Integers, labels_for, products, widened

UpdateRule = Literal["each", "hard", "mean"]
"""What a cluster's row moves towards: each of its samples in turn, the least similar one, or their mean."""

AMPLE_CLUSTERS = 2**19


def cluster_capacity(images: int) -> int:
    """Return how many clusters of this many images a memory should have room for.

    Up to a million images, that is all that there can be, since a cluster has at least two. Beyond, so many rows would
    be most of a GPU's memory and of a step's work, and there is room for every cluster of 16 images or more.
    """
    return min(images // 2, max(AMPLE_CLUSTERS, images // 16))


class ClusterMemory(nn.Module):
    """Keeps one unit row for each cluster (Dai et al., Cluster Contrast, ACCV 2022).

    Called with (N, width) features and (N,) labels, it returns the cross-entropy of their cosines to the rows,
    divided by `temperature`. `update` makes a row unit(momentum * row + (1 - momentum) * feature).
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
    def reset(self, centroids: Array) -> None:
        """Refill the bank in place from (clusters, width) unit rows."""
        self.bank.zero_()[: len(centroids)] = widened(centroids)
        self.active.zero_()[: len(centroids)] = True

    def logits(self, features: Array) -> Tensor:
        """Return (N, capacity) logits, which are -inf for the rows that are not in use."""
        similarities = products(F.normalize(widened(features).to(self.bank), dim=1), self.bank)
        return (similarities / self.temperature).masked_fill(~self.active, -torch.inf)

    def forward(self, features: Array, labels: Integers) -> Tensor:
        return CrossEntropy()(self.logits(features), labels)

    @torch.no_grad()
    def update(self, features: Array, labels: Integers) -> None:
        features, labels = batch_for(self.bank, features, labels)
        features = F.normalize(features, dim=1)
        if self.rule == "each":
            write_in_order(self.bank, labels, features, self.momentum)
        elif self.rule == "hard":
            write_once(self.bank, labels, least_similar(self.bank, labels, features), self.momentum)
        else:
            same = (labels[:, None] == labels).to(features.dtype)
            write_once(self.bank, labels, products(same, features.T) / same.sum(dim=1, keepdim=True), self.momentum)


class HybridMemory(nn.Module):
    """Keeps one row for each image, and reads each label as the mean of its rows (Ge et al., SpCL, NeurIPS 2020).

    Called with (N, width) features and their (N,) rows, it returns the unified contrastive loss.
    Features are unit rows. Labels lie in range(size), and may have gaps. An image labelled -1 is a class of its own.
    """

    def __init__(self, size: int, width: int, *, temperature: float = 0.05, momentum: float = 0.2) -> None:
        super().__init__()
        self.temperature, self.momentum = temperature, momentum
        self.bank = nn.Buffer(torch.zeros(size, width))
        self.labels = nn.Buffer(torch.arange(size))

    def forward(self, features: Array, rows: Integers) -> Tensor:
        features, rows = batch_for(self.bank, features, rows)
        outliers = self.labels < 0
        # The labels that no image has sort first, and there are enough for every outlier.
        labels = torch.where(outliers, _sizes(self.labels).argsort()[outliers.cumsum(0) - 1], self.labels)
        # The similarity to a mean is the mean of the similarities, and those are far fewer numbers to add.
        similarities = products(self.bank, features) / self.temperature
        totals, sizes = torch.zeros_like(similarities).index_add(0, labels, similarities), _sizes(labels)
        logits = (totals.T / sizes.clamp(min=1)).masked_fill(sizes == 0, -torch.inf)
        probability = logits.softmax(dim=1).gather(1, labels[rows, None])[:, 0]
        # The floor is part of the method: it silences hopeless samples.
        return masked_mean(-(probability + 1e-6).log(), rows >= 0)

    @torch.no_grad()
    def update(self, features: Array, rows: Integers) -> None:
        features, rows = batch_for(self.bank, features, rows)
        write_in_order(self.bank, rows, features, self.momentum)


def update_with_hardest(means: ClusterMemory, hard: ClusterMemory, features: Array, labels: Integers) -> None:
    """Update a pair of memories from (N, width) features with (N,) labels, as ASM and BMIL do.

    Each cluster's row in `hard` moves towards the sample that is least like its row in `means`. Then `means` moves
    by its own rule. Both use the momentum of `means`.
    """
    features, labels = batch_for(means.bank, features, labels)
    write_once(hard.bank, labels, least_similar(means.bank, labels, F.normalize(features, dim=1)), means.momentum)
    means.update(features, labels)


def _sizes(labels: Tensor) -> Tensor:
    """How many images have each label in range(len(labels))."""
    return torch.zeros_like(labels).index_add(0, labels.clamp(min=0), (labels >= 0).long())


def batch_for(bank: Tensor, features: Array, labels: Integers) -> tuple[Tensor, Tensor]:
    """Return the (N, width) features in the bank's type and on its device, with their (N,) labels beside them."""
    tensor = widened(features).to(bank)
    return tensor, labels_for(tensor, labels)


def least_similar(bank: Tensor, rows: Tensor, features: Tensor) -> Tensor:
    """For each sample, the feature in the batch that shares its row and is least like that row."""
    similarity = (features * bank[rows]).sum(dim=1)
    return features[torch.where(rows[:, None] == rows, similarity, torch.inf).argmin(dim=1)]


def write_once(bank: Tensor, rows: Tensor, features: Tensor, momentum: float) -> None:
    """One write for each row. Samples that share a row must bring the same feature."""
    places, same = _places(rows)
    due, writers = same.max(dim=1)
    bank[places] = _moved(bank[places], features[writers], due, momentum)


def write_in_order(bank: Tensor, rows: Tensor, features: Tensor, momentum: float) -> None:
    """The result of writing one sample at a time, in rounds that each write every row once."""
    places, same = _places(rows)
    writes_after = same.triu(diagonal=1).sum(dim=1)
    rounds = torch.arange(min(len(rows), _writes_remembered(momentum)), device=rows.device).flip(0)
    due, writers = (same & (writes_after == rounds[:, None, None])).max(dim=2)
    state = bank[places]
    for writing, writer in zip(due, writers, strict=True):
        state = _moved(state, features[writer], writing, momentum)
    bank[places] = state


def _places(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The row at which each sample stores a result, and the (N, N) mask of the samples that write to that row.

    So that shapes stay fixed, an outlier stores to row 0 whatever the other samples make of that row.
    """
    places = rows.clamp(min=0)
    return places, places[:, None] == rows


def _moved(state: Tensor, features: Tensor, due: Tensor, momentum: float) -> Tensor:
    return torch.where(due[:, None], F.normalize(features.lerp(state, momentum), dim=1), state)


def _writes_remembered(momentum: float) -> int:
    """How many of a row's latest writes still show in float32, which bounds the rounds without reading the batch.

    A write of unit vectors shrinks any earlier difference by at least m / (1 - 2m).
    """
    if momentum >= 1 / 3:
        return 2**31
    return math.ceil(math.log(1e-8) / math.log(max(momentum, 1e-9) / (1 - 2 * momentum)))
