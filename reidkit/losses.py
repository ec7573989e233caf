"""Losses on logits or embeddings and labels. All have fixed shapes, so they compile and can be captured.

A negative label marks an outlier. Each loss is that of the batch without its outliers, or zero if nothing is left.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.options import Fraction, Kind, Weight
from reidkit.utils.arrays import Array, Integers, labels_for, products, widened

Loss = Annotated[Callable[[Tensor, Tensor], Tensor], Kind("loss")]


@dataclass(frozen=True)
class CrossEntropy:
    """The mean cross-entropy of (N, classes) logits, with label smoothing (Szegedy et al., CVPR 2016).

    The labels are (N,) classes, or an (N, classes) tensor of soft targets in which an outlier's row is zero.
    Classes whose logit is -inf are unused, and take no share of the smoothing.
    """

    smoothing: Fraction = 0.0

    def __call__(self, logits: Array, labels: Integers) -> Tensor:
        log_probabilities = widened(logits).log_softmax(dim=1)
        if isinstance(labels, Tensor) and labels.is_floating_point() and labels.shape == log_probabilities.shape:
            losses, known = -(labels * log_probabilities.where(labels > 0, 0)).sum(dim=1), labels.any(dim=1)
        else:
            classes = labels_for(log_probabilities, labels)
            losses, known = F.nll_loss(log_probabilities, classes, ignore_index=-1, reduction="none"), classes >= 0
        if self.smoothing:
            unused = log_probabilities.isneginf()
            uniform = -log_probabilities.masked_fill(unused, 0).sum(dim=1) / (~unused).sum(dim=1)
            losses = (1 - self.smoothing) * losses + self.smoothing * uniform
        return masked_mean(losses, known)


@dataclass(frozen=True)
class Triplet:
    """The batch-hard triplet loss of (N, width) features with (N,) labels (Hermans et al., 2017).

    It is the mean over anchors of max(0, margin + farthest positive - nearest negative), in Euclidean distances.
    """

    margin: Weight = 0.3

    def __call__(self, features: Array, labels: Integers) -> Tensor:
        distances = pairwise_distances(features)
        positive, negative = pair_masks(labels_for(distances, labels))
        farthest = distances.masked_fill(~positive, -torch.inf).amax(dim=1)
        nearest = distances.masked_fill(~negative, torch.inf).amin(dim=1)
        return masked_mean(F.relu(self.margin + farthest - nearest), negative.any(dim=1))


def pairwise_distances(features: Array) -> Tensor:
    """Return the (N, N) Euclidean distances in at least float32, floored so that the gradient stays finite at zero."""
    rows = widened(features)
    gram = products(rows, rows)
    lengths = gram.diagonal()
    return (lengths[:, None] + lengths - 2 * gram).clamp(min=1e-12).sqrt()


def pair_masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, N) masks of the positive pairs and of the negative pairs. An outlier is in neither."""
    same, known = labels[:, None] == labels, (labels[:, None] >= 0) & (labels >= 0)
    return same & known, ~same & known


def masked_mean(values: Tensor, kept: Tensor) -> Tensor:
    """Return the mean of the kept values, or zero if there are none."""
    return values.where(kept, 0).sum() / kept.sum().clamp(min=1)
