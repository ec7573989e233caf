"""MMT's losses. No gradient reaches a teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.losses import masked_mean, pair_masks, pairwise_distances
from reidkit.utils.arrays import Array, Integers, labels_for, widened


def soft_cross_entropy(logits: Array, teacher_logits: Array) -> Tensor:
    """Return the cross-entropy of (N, classes) logits against a teacher's softmax (Ge et al., ICLR 2020).

    Classes whose logit is -inf are unused.
    """
    scores = widened(logits)
    log_probabilities = scores.log_softmax(dim=1).masked_fill(scores.isneginf(), 0)
    return -(widened(teacher_logits).detach().softmax(dim=1) * log_probabilities).sum(dim=1).mean()


def soft_triplet(features: Array, labels: Integers, teacher_features: Array | None = None) -> Tensor:
    """The softmax-triplet loss on each anchor's hardest pair. A teacher's verdict on that pair softens the target.

    Outliers, whose labels are negative, take no part.
    """
    distances = pairwise_distances(features)
    same, different = pair_masks(labels_for(distances, labels))
    positive = distances.masked_fill(~same, -torch.inf).argmax(dim=1, keepdim=True)
    negative = distances.masked_fill(~different, torch.inf).argmin(dim=1, keepdim=True)

    def margins(matrix: Tensor) -> Tensor:
        return matrix.gather(1, negative) - matrix.gather(1, positive)

    if teacher_features is None:
        losses = -F.logsigmoid(margins(distances))
    else:
        targets = margins(pairwise_distances(teacher_features).detach()).sigmoid()
        losses = F.binary_cross_entropy_with_logits(margins(distances), targets, reduction="none")
    return masked_mean(losses[:, 0], different.any(dim=1))
