"""Arithmetic on label vectors, in which a negative value leaves an image out."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.utils.arrays import Array, Integers, integers, like, widened


def renumber(labels: Array) -> Any:
    """Number the groups 0, 1, ... by first appearance. Negative labels and one-image groups become -1."""
    values, group, sizes = integers(labels, "labels").unique(return_inverse=True, return_counts=True)
    kept = (values >= 0) & (sizes > 1)
    positions = torch.arange(len(labels), device=group.device)
    first = torch.full_like(sizes, len(labels)).scatter_reduce(0, group, positions, "amin")
    numbers = first.masked_fill(~kept, len(labels)).argsort().argsort()
    return like(labels, numbers.masked_fill(~kept, -1)[group])


def outliers_as_singletons(labels: Tensor) -> Tensor:
    """Give each outlier among (N,) pseudo-labels a label of its own, numbered after the clusters."""
    noise = labels < 0
    return torch.where(noise, cluster_count(labels) + noise.cumsum(0) - 1, labels)


def cluster_count(labels: Tensor) -> int:
    """Return the number of clusters in (N,) pseudo-labels that are numbered from 0."""
    return max(0, int(labels.max()) + 1)


def require_clusters(labels: Tensor, modality: str) -> int:
    """Return the number of clusters, or raise `UsageError` if there are too few to learn from."""
    count, left_out = cluster_count(labels), int((labels < 0).sum())
    if count < 2:
        direction = "raise" if 2 * left_out > len(labels) else "lower"
        raise UsageError(
            f"Training needs at least 2 clusters, but the {len(labels)} {modality} images gave {count}, with "
            f"{left_out} left out. With a DBSCAN labeler, {direction} labeler.eps, or set labeler.k1 near the number "
            "of images of one person. A very short labeler training can do worse than none (labeler.epochs=0)."
        )
    return count


def centroids(features: Array, labels: Integers) -> Any:
    """Return the (clusters, width) unit means of (N, width) features, as the same kind of array, without outliers."""
    rows = widened(features)
    owners = integers(labels, "labels", len(rows)).to(rows.device).clamp(min=-1)
    sums = rows.new_zeros(cluster_count(owners) + 1, rows.shape[1]).index_add_(0, owners + 1, rows)
    return like(features, F.normalize(sums[1:], dim=1))


def group_means(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return the mean of the rows of each group in range(count), which is zero for an empty group."""
    groups = groups.to(values.device)
    sizes = groups.bincount(minlength=count).clamp(min=1).view(-1, *[1] * (values.ndim - 1))
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, groups, values) / sizes


def places_within(groups: Tensor) -> Tensor:
    """Return each row's place among the rows of its group. The (N,) groups are numbered from 0."""
    sizes = groups.bincount()
    return groups.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[groups]


def thinned(groups: Tensor, most: int) -> Tensor:
    """Return a mask of at most this many rows of each group, evenly spaced, since neighbouring frames are alike."""
    return places_within(groups) * most % groups.bincount()[groups] < most


def least_typical(features: Tensor, labels: Tensor, centres: Tensor) -> Tensor:
    """Find the member of each cluster that is least like its centre. A tie goes to the first."""
    members = (labels >= 0).nonzero()[:, 0]
    order = members[(features * centres[labels]).sum(dim=1)[members].argsort(stable=True)]
    ranks = torch.arange(len(order), device=order.device)
    return features[order[ranks.new_full((len(centres),), len(order)).scatter_reduce(0, labels[order], ranks, "amin")]]


def commonest(values: Tensor, groups: Tensor, size: int) -> Tensor:
    """Return, for each of `size` groups, the value that most of its members hold.

    A tie goes to the lowest value, and a group that has none gets -1.
    """
    known = (values >= 0) & (groups >= 0)
    span = cluster_count(values) + 1
    pairs, counts = (groups[known] * span + values[known]).unique(return_counts=True)
    votes = counts * span + (span - 1 - pairs % span)
    best = values.new_zeros(size).scatter_reduce(0, pairs // span, votes, "amax")
    return torch.where(best > 0, span - 1 - best % span, -1)
