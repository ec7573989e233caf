"""Joining clusters into people, within what is known of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.labeling.disjoint_sets import DisjointSets
from reidkit.labels import cluster_count, renumber


class Constraints(NamedTuple):
    """What is known of N training images, the visible ones first. A group is a set of images of one person."""

    groups: Tensor
    """(N,): each image's group, numbered from 0, or -1 if nothing is known of it."""
    named: Tensor
    """(groups,): whether a group has an identity. No two such groups are one person."""
    different: Tensor
    """(pairs, 2): further groups that are not one person."""
    junk: Tensor
    """(N,): whether an image shows no one."""
    answered: Tensor
    """(N,): whether an answer of `same` names an image."""

    @classmethod
    def none(cls, count: int) -> "Constraints":
        nothing = torch.zeros(count, dtype=torch.bool)
        return cls(torch.full((count,), -1), nothing[:0], torch.zeros(0, 2, dtype=torch.long), nothing, nothing)


class Partition:
    """Starts from clusters, corrects them by the constraints, and joins them wherever no constraint forbids it.

    A group joins a cluster if most of either lies in the other, or if an answer of `same` names an image in both.
    All tensors are on the CPU.
    """

    def __init__(self, clusters: Tensor, constraints: Constraints) -> None:
        clusters, groups = (each.masked_fill(constraints.junk, -1) for each in (clusters, constraints.groups))
        first = cluster_count(clusters)
        self._nodes = torch.where(groups >= 0, first + groups, clusters)
        self._people = DisjointSets([False] * first + constraints.named.tolist())
        for one, other in (first + constraints.different).tolist():
            self._people.separate(one, other)

        both = (clusters >= 0) & (groups >= 0)
        sizes = torch.cat([clusters[clusters >= 0], self._nodes[groups >= 0]]).bincount()
        overlaps = torch.stack([clusters[both], self._nodes[both]])
        pairs, places, shared = overlaps.unique(dim=1, return_inverse=True, return_counts=True)
        joined = 2 * shared > sizes[pairs].amin(dim=0)
        joined[places[constraints.answered[both]]] = True
        order = shared.argsort(descending=True, stable=True)
        for one, other in pairs.T[order[joined[order]]].tolist():
            self._people.unite(one, other)

    def join(self, one: int, other: int) -> bool:
        """Make the classes of two images one, and return whether that was allowed. An outlier joins nothing."""
        nodes = int(self._nodes[one]), int(self._nodes[other])
        return min(nodes) >= 0 and self._people.unite(*nodes)

    def labels(self) -> Tensor:
        """Return each image's class, numbered from 0, with -1 for an outlier."""
        return renumber(torch.tensor([*map(self._people.root, range(len(self._people.named))), -1])[self._nodes])
