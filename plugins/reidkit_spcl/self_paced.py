"""SpCL's self-paced filter: keep the clusters that survive a small change of eps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from reidkit.clustering import Graph, dbscan
from reidkit.labels import outliers_as_singletons, renumber


@dataclass(frozen=True)
class Reliability:
    """SpCL's two measures of a cluster's reliability, each with a value for each of the N samples."""

    groups: Tensor
    """These are DBSCAN's clusters at eps, with each outlier in a group of its own."""
    independence: Tensor
    """This is the intersection over union of each sample's group with its group at a looser eps."""
    compactness: Tensor
    """This is the same overlap with its group at a tighter eps."""

    def threshold(self, kept_share: float = 0.9) -> float | None:
        """The independence that this share of the clusters reaches. None if there is no cluster."""
        scores = self._best_in_group(self.independence)[torch.bincount(self.groups) > 1].sort(descending=True).values
        return float(scores[min(len(scores) - 1, round(kept_share * len(scores)))]) if len(scores) else None

    def labels(self, threshold: float) -> Tensor:
        """The most compact members of the independent clusters, renumbered. All others are -1."""
        independent = self._best_in_group(self.independence)[self.groups] >= threshold
        compact = self.compactness == self._best_in_group(self.compactness)[self.groups]
        return renumber(self.groups.masked_fill(~(independent & compact), -1))

    def _best_in_group(self, scores: Tensor) -> Tensor:
        return scores.new_zeros(int(self.groups.max()) + 1).scatter_reduce(0, self.groups, scores, "amax")


def reliability(graph: Graph, *, eps: float = 0.6, eps_gap: float = 0.02, min_samples: int = 4) -> Reliability:
    """Cluster at eps and at eps plus and minus `eps_gap`, and measure how much each sample's cluster changes.

    These are the independence and compactness of SpCL (Ge et al., NeurIPS 2020). The graph must reach eps + eps_gap.
    """
    groups, loose, tight = (
        outliers_as_singletons(dbscan(graph, eps=radius, min_samples=min_samples))
        for radius in (eps, eps + eps_gap, eps - eps_gap)
    )
    return Reliability(groups, _overlap(groups, loose), _overlap(groups, tight))


def _overlap(first: Tensor, second: Tensor) -> Tensor:
    """For each sample, the intersection over union of the two groups that hold it."""
    shared = _group_size(first * len(first) + second)
    return shared / (_group_size(first) + _group_size(second) - shared)


def _group_size(labels: Tensor) -> Tensor:
    _, group, sizes = labels.unique(return_inverse=True, return_counts=True)
    return sizes[group]
