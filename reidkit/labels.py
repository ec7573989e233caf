"""Arithmetic on label vectors, in which a negative value leaves an image out."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.utils.arrays import Array, Integers, as_tensor, integers, like, row_blocks, widened

logger = logging.getLogger(__name__)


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


def largest_clusters(labels: Tensor, most: int) -> Tensor:
    """Return (N,) pseudo-labels with at most this many clusters. The images of any smaller ones become outliers."""
    if (count := cluster_count(labels)) <= most:
        return labels
    smallest = labels[labels >= 0].bincount().argsort(descending=True, stable=True)[most:]
    dropped = torch.isin(labels, smallest)
    message = "The memory has room for %d of %d clusters, so the %d images of the smallest are left out this epoch."
    logger.warning(message, most, count, int(dropped.sum()))
    return renumber(labels.masked_fill(dropped, -1))


def centroids(features: Array, labels: Integers) -> Any:
    """Return the (clusters, width) unit means of (N, width) features, as the same kind of array, without outliers."""
    rows = features if isinstance(features, Tensor) else as_tensor(features)
    return like(features, unit_means(rows, integers(labels, "labels", len(rows)).to(rows.device)))


def unit_means(features: Tensor, labels: Tensor) -> Tensor:
    """The same on the labels' device, through which features of any type and on any device pass in blocks."""
    owners, dtype = labels.clamp(min=-1) + 1, torch.promote_types(features.dtype, torch.float32)
    sums = labels.new_zeros(cluster_count(labels) + 1, features.shape[1], dtype=dtype)
    for block in row_blocks(*features.shape):
        sums.index_add_(0, owners[block], widened(features[block].to(labels.device)))
    return F.normalize(sums[1:], dim=1)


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
    similarities = [
        (features[block].to(centres.device) * centres[labels[block]]).sum(dim=1)
        for block in row_blocks(*features.shape)
    ]
    order = members[torch.cat(similarities)[members].argsort(stable=True)]
    ranks = torch.arange(len(order), device=order.device)
    chosen = order[ranks.new_full((len(centres),), len(order)).scatter_reduce(0, labels[order], ranks, "amin")]
    return features[chosen.to(features.device)].to(centres)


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
