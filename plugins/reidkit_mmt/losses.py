"""MMT's losses. No gradient reaches a teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.losses import pairwise_distances


def soft_cross_entropy(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Classes whose logit is -inf are unused."""
    log_probabilities = logits.log_softmax(dim=1).masked_fill(logits.isneginf(), 0)
    return -(teacher_logits.detach().softmax(dim=1) * log_probabilities).sum(dim=1).mean()


def soft_triplet(features: Tensor, labels: Tensor, teacher_features: Tensor | None = None) -> Tensor:
    """The softmax-triplet loss on each anchor's hardest pair. A teacher's verdict on that pair softens the target."""
    distances, same = pairwise_distances(features), labels[:, None] == labels
    positive = distances.masked_fill(~same, -torch.inf).argmax(dim=1, keepdim=True)
    negative = distances.masked_fill(same, torch.inf).argmin(dim=1, keepdim=True)

    def margins(matrix: Tensor) -> Tensor:
        return matrix.gather(1, negative) - matrix.gather(1, positive)

    if teacher_features is None:
        return -F.logsigmoid(margins(distances)).mean()
    targets = margins(pairwise_distances(teacher_features.detach())).sigmoid()
    return F.binary_cross_entropy_with_logits(margins(distances), targets)
