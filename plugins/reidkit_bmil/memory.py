"""The memory of clusters that span both modalities."""

import torch
from torch import Tensor, nn

from reidkit.labels import unit_means
from reidkit.losses import masked_mean
from reidkit.memories import ClusterMemory, batch_for, update_with_hardest
from reidkit.utils.arrays import Array, Integers, as_tensor, labels_for


class PrototypeMemory(nn.Module):
    """BMIL's memory of clusters that span both modalities (Wang et al., AAAI 2026).

    Cluster c has the rows 2c for its visible images and 2c + 1 for its infrared ones, where it has any. Called with
    (N, width) features and their (N,) clusters, it returns the mean of its losses against the mean and the hard rows.
    """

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
        """Refill both banks from (images, width) unit features and their rows, which are negative for outliers."""
        features = as_tensor(features)
        rows = labels_for(features, rows).to(self.means.bank.device)
        means = unit_means(features, rows)
        for memory in (self.means, self.hard):
            memory.reset(means)
            memory.active.zero_()[rows[rows >= 0]] = True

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
