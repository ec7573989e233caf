"""How well pseudo-labels agree with true identities (the supplement of Wang et al., ECCV 2022)."""

from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.labels import outliers_as_singletons, renumber
from reidkit.utils.arrays import Integers, integers


class LabelQuality(NamedTuple):
    r_gt: float
    """The mean share of a person's kept images that lie in their largest cluster."""
    r_ct: float
    """The mean share of a cluster that belongs to its commonest person."""
    p_v: float
    """The share of images kept."""
    q_v: float
    """The smaller of the numbers of clusters and people over the larger."""
    r_plq: float
    """The mean of r_gt and r_ct, times p_v and q_v."""


def label_quality(true_ids: Integers, labels: Integers) -> LabelQuality:
    """Compare (N,) pseudo-labels with the true identities, and return R_plq with its parts.

    Outliers and one-image clusters are dropped first.
    """
    people = integers(true_ids, "true_ids").cpu()
    clusters = renumber(integers(labels, "labels", len(people)).cpu())
    kept = clusters >= 0
    if not kept.any():
        return LabelQuality(0.0, 0.0, 0.0, 0.0, 0.0)
    r_gt, r_ct = _purity(people[kept], clusters[kept]), _purity(clusters[kept], people[kept])
    p_v = int(kept.sum()) / len(kept)
    fewer, more = sorted([len(people.unique()), int(clusters.max()) + 1])
    return LabelQuality(r_gt, r_ct, p_v, fewer / more, (r_gt + r_ct) / 2 * p_v * fewer / more)


def label_agreement(first: Integers, second: Integers) -> float:
    """Return the adjusted Rand index of two sets of (N,) pseudo-labels (Hubert and Arabie, 1985).

    It is 1 if they group alike, and near 0 by chance. Each outlier is a group of its own.
    """
    from sklearn.metrics import adjusted_rand_score  # It takes a second to load, and only training needs it.

    one = outliers_as_singletons(renumber(integers(first, "first").cpu()))
    other = outliers_as_singletons(renumber(integers(second, "second", len(one)).cpu()))
    return float(adjusted_rand_score(one.numpy(), other.numpy()))


def _purity(groups: Tensor, values: Tensor) -> float:
    _, group, sizes = groups.unique(return_inverse=True, return_counts=True)
    _, pair, counts = (values.unique(return_inverse=True)[1] * len(sizes) + group).unique(
        return_inverse=True, return_counts=True
    )
    largest = torch.zeros_like(sizes).scatter_reduce(0, group, counts[pair], "amax")
    return float((largest.double() / sizes).mean())
