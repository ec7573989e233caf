"""Losses on logits or embeddings and labels. All have fixed shapes, so they compile and can be captured."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.options import Fraction, Kind, Weight

Loss = Annotated[Callable[[Tensor, Tensor], Tensor], Kind("loss")]


@dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy of logits. Classes whose logit is -inf are unused, and take no share of the smoothing."""

    smoothing: Fraction = 0.0

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_probabilities = logits.log_softmax(dim=1)
        loss = F.nll_loss(log_probabilities, labels)
        if not self.smoothing:
            return loss
        unused = logits.isneginf()
        uniform = -(log_probabilities.masked_fill(unused, 0).sum(dim=1) / (~unused).sum(dim=1)).mean()
        return (1 - self.smoothing) * loss + self.smoothing * uniform


@dataclass(frozen=True)
class Triplet:
    """Batch-hard triplet loss on Euclidean distances (Hermans et al., 2017)."""

    margin: Weight = 0.3

    def __call__(self, features: Tensor, labels: Tensor) -> Tensor:
        distances = pairwise_distances(features)
        same = labels[:, None] == labels
        farthest = distances.masked_fill(~same, -torch.inf).amax(dim=1)
        nearest = distances.masked_fill(same, torch.inf).amin(dim=1)
        return F.relu(self.margin + farthest - nearest).mean()


def pairwise_distances(features: Tensor) -> Tensor:
    """Euclidean distances, floored so that the gradient stays finite at zero."""
    products = features @ features.T
    lengths = products.diagonal()
    return (lengths[:, None] + lengths - 2 * products).clamp(min=1e-12).sqrt()
