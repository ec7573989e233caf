"""The adversarial modality classifier."""

import torch
from torch import Tensor, nn

from reidkit.models import neck


def reversal_coefficient(counter: Tensor) -> Tensor:
    """Return the strength of the gradient reversal (Ganin and Lempitsky, ICML 2015).

    It grows from 0 towards 1, so that the classifier learns before the backbone starts to fight it.
    """
    return 2 * torch.sigmoid(counter / 1000) - 1


def reverse_gradient(inputs: Tensor, coefficient: Tensor) -> Tensor:
    """Return the inputs unchanged, and multiply their gradient by minus the coefficient."""
    constant = inputs.detach()
    return constant - coefficient * (inputs - constant)


class ModalityClassifier(nn.Module):
    """OTLA's adversarial classifier, which tells the modality from (N, width) features (Wang et al., ECCV 2022).

    Each output is a logit for "visible". The last batch norm centres it, or its loss would swamp the others.
    """

    def __init__(
        self, width: int, hidden_width: int, outputs: int = 1, *, dropout: float = 0.5, batch_norm: bool = True
    ) -> None:
        super().__init__()
        first, second = nn.Linear(width, hidden_width), nn.Linear(hidden_width, hidden_width)
        last = nn.Linear(hidden_width, outputs)
        nn.init.kaiming_normal_(first.weight, mode="fan_out")
        nn.init.kaiming_normal_(second.weight, mode="fan_out")
        nn.init.normal_(last.weight, std=0.001)
        for layer in (first, second, last):
            nn.init.zeros_(layer.bias)
        self.layers = nn.Sequential(first, nn.ReLU(), nn.Dropout(dropout), second, nn.ReLU(), nn.Dropout(dropout), last)
        self.norm = neck(outputs) if batch_norm else nn.Identity()

    def forward(self, features: Tensor, coefficient: Tensor) -> Tensor:
        return self.norm(self.layers(reverse_gradient(features, coefficient)))
