"""Prediction alignment between the modalities."""

import torch.nn.functional as F
from torch import Tensor

from reidkit.utils.arrays import Array, products, widened


def prediction_alignment(visible: Array, infrared: Array) -> tuple[Tensor, Tensor]:
    """Return L_vr and L_rv of Wang et al. (ECCV 2022), from each modality's (N, classes) identity logits.

    Each is a KL divergence of predictions that attention has mixed across the batch. Gradients reach both arguments.
    """
    visible, infrared = widened(visible), widened(infrared)
    return _divergence(visible, _mix(visible, infrared)), _divergence(_mix(infrared, visible), _mix(infrared, infrared))


def _mix(queries: Tensor, values: Tensor) -> Tensor:
    return products(products(F.normalize(queries, dim=1), F.normalize(values, dim=1)).softmax(dim=1), values.T)


def _divergence(first: Tensor, second: Tensor) -> Tensor:
    log_p, log_q = first.log_softmax(dim=1), second.log_softmax(dim=1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=1).mean()
