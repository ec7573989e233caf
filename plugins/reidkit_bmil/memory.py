"""The memory of clusters that span both modalities."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.losses import masked_mean
from reidkit.memories import ClusterMemory, batch_for, least_similar, write_once
from reidkit.utils.arrays import Array, Integers


def update_with_hardest(means: ClusterMemory, hard: ClusterMemory, features: Array, rows: Integers) -> None:
    """Move `hard` to the member least like the mean, and then the mean to the members' mean."""
    features, rows = batch_for(means.bank, features, rows)
    write_once(hard.bank, rows, least_similar(means.bank, rows, F.normalize(features, dim=1)), means.momentum)
    means.update(features, rows)


class PrototypeMemory(nn.Module):
    """Cluster c has the rows 2c for its visible images and 2c + 1 for its infrared ones, where it has any."""

    def __init__(
        self, clusters: int, width: int, *, temperature: float = 0.05, momentum: float = 0.1, candidates: int = 50
    ) -> None:
        super().__init__()
        self.candidates = min(candidates, 2 * clusters)
        self.means, self.hard = (
            ClusterMemory(2 * clusters, width, temperature=temperature, momentum=momentum, rule="mean")
            for _ in range(2)
        )

    @torch.no_grad()
    def reset(self, features: Array, rows: Integers) -> None:
        """From unit features and their rows, negative for noise."""
        features, rows = batch_for(self.means.bank, features, rows)
        kept = rows >= 0
        sums = torch.zeros_like(self.means.bank).index_add_(0, rows[kept], features[kept])
        for memory in (self.means, self.hard):
            memory.bank.copy_(F.normalize(sums, dim=1))
            memory.active.zero_()[rows[kept]] = True

    def forward(self, features: Array, clusters: Integers) -> Tensor:
        """Every prototype of a sample's cluster is a positive, against the highest-scoring others."""
        features, clusters = batch_for(self.means.bank, features, clusters)
        owners = torch.arange(len(self.means.bank), device=clusters.device) // 2
        positive, losses = (owners == clusters[:, None]) & self.means.active, []
        for memory in (self.means, self.hard):
            logits = memory.logits(features)
            chosen = logits.detach().masked_fill(positive, torch.inf).topk(self.candidates, dim=1).indices
            log_probabilities, wanted = logits.gather(1, chosen).log_softmax(dim=1), positive.gather(1, chosen)
            each = -log_probabilities.where(wanted, 0).sum(dim=1) / wanted.sum(dim=1).clamp(min=1)
            losses.append(masked_mean(each, clusters >= 0))
        return (losses[0] + losses[1]) / 2

    @torch.no_grad()
    def update(self, features: Array, rows: Integers) -> None:
        update_with_hardest(self.means, self.hard, features, rows)
