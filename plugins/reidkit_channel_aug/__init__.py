"""Channel augmentation (Ye et al., ICCV 2021) as kornia modules. Each image gets its own draw.

The papers apply all three after normalisation.
"""

from typing import Any

import kornia.augmentation as K
import torch
from torch import Tensor

import reidkit
from reidkit.augmentation import Erase, Parameters, luma
from reidkit.options import Fraction
from reidkit.registry import Registry
from reidkit.training.separable import separable

__all__ = ["AdaptiveGray", "ChannelErase", "ChannelExchange"]


@separable
class ChannelExchange(K.IntensityAugmentationBase2D):
    """Copies one of red, green and blue into all three channels of an (N, 3, H, W) batch (Ye et al., ICCV 2021)."""

    def __init__(self, p: Fraction = 1.0) -> None:
        super().__init__(p=p)

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Parameters:
        return {"channel": torch.randint(3, (batch_shape[0],), device=self.device)}

    def apply_transform(self, input: Tensor, params: Parameters, flags: Any, transform: Any = None) -> Tensor:
        return _spread(input, params["channel"])


@separable
class AdaptiveGray(K.IntensityAugmentationBase2D):
    """Copy one channel into all three (a quarter each), or use the luma (an eighth), or change nothing."""

    def __init__(self, p: Fraction = 1.0) -> None:
        super().__init__(p=p)

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Parameters:
        return {"eighth": torch.randint(8, (batch_shape[0],), device=self.device)}

    def apply_transform(self, input: Tensor, params: Parameters, flags: Any, transform: Any = None) -> Tensor:
        eighth = params["eighth"].to(input.device)
        gray = _spread(torch.cat([input, luma(input)], dim=1), eighth // 2)
        return input.where(eighth[:, None, None, None] == 7, gray)


@separable
class ChannelErase(Erase):
    """Random erasing with the paper's value for each channel."""

    def __init__(self, p: Fraction = 0.5) -> None:
        super().__init__(p=p, fill=(0.4914, 0.4822, 0.4465))


def _spread(images: Tensor, channels: Tensor) -> Tensor:
    chosen = images[torch.arange(len(images), device=images.device), channels.to(images.device)]
    return chosen[:, None].repeat(1, 3, 1, 1)


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("augmentation", "channel_exchange", ChannelExchange)
    registry.add("augmentation", "adaptive_gray", AdaptiveGray)
    registry.add("augmentation", "channel_erase", ChannelErase)
