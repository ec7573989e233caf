"""Batched augmentations as kornia modules. Each image gets its own draw, and nothing is read back to the host."""

import copy
import math
from typing import Annotated, Any

import kornia.augmentation as K
import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from reidkit.options import Fraction, Kind, Natural, Positive
from reidkit.utils.imagenet import IMAGENET_MEAN, IMAGENET_STD

LUMA = (0.299, 0.587, 0.114)
"""The shares of red, green and blue in brightness."""

Parameters = dict[str, Tensor]
Finite = Annotated[float, Field(allow_inf_nan=False)]


def luma(images: Tensor) -> Tensor:
    """Return the brightness of each pixel of (N, 3, H, W) RGB images."""
    red, green, blue = images.split(1, dim=1)
    return (LUMA[0] * red).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


class Flip(K.RandomHorizontalFlip):
    """Mirror left and right."""

    def __init__(self, p: Fraction = 0.5) -> None:
        super().__init__(p=p)


class Grayscale(K.IntensityAugmentationBase2D):
    """Replace every channel with the luma."""

    def __init__(self, p: Fraction = 0.5) -> None:
        super().__init__(p=p)

    def apply_transform(self, input: Tensor, params: Parameters, flags: Any, transform: Any = None) -> Tensor:
        return luma(input).expand_as(input)


class PadCrop(K.AugmentationBase2D):
    """Pad with black on every side, then crop back to the same size at a random place."""

    def __init__(self, padding: Natural = 10) -> None:
        super().__init__(p=1.0)
        self.padding = padding

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Parameters:
        return {"corner": torch.randint(2 * self.padding + 1, (batch_shape[0], 2), device=self.device)}

    def apply_transform(self, input: Tensor, params: Parameters, flags: Any, transform: Any = None) -> Tensor:
        count, _, height, width = input.shape
        top, left = params["corner"].to(input.device).unbind(dim=1)
        padded = F.pad(input.permute(0, 2, 3, 1), (0, 0, *(self.padding,) * 4))
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).movedim(3, -1)
        return windows[torch.arange(count, device=input.device), top, left].permute(0, 3, 1, 2)


class Jitter(K.IntensityAugmentationBase2D):
    """torchvision's colour jitter. Each image has its own factors, and a batch shares one order of the four steps."""

    def __init__(
        self,
        brightness: Fraction = 0.5,
        contrast: Fraction = 0.5,
        saturation: Fraction = 0.5,
        hue: Annotated[float, Field(ge=0, le=0.5)] = 0.5,
    ) -> None:
        super().__init__(p=1.0)
        self.brightness, self.contrast, self.saturation, self.hue = brightness, contrast, saturation, hue

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Parameters:
        draws = torch.empty(4, batch_shape[0], device=self.device).uniform_(-1, 1)
        spreads = (self.brightness, self.contrast, self.saturation, self.hue)
        # The order is drawn on the host, where reading it costs nothing.
        return {"amounts": torch.stack(list(map(torch.mul, draws, spreads))), "order": torch.randperm(4, device="cpu")}

    def apply_transform(self, input: Tensor, params: Parameters, flags: Any, transform: Any = None) -> Tensor:
        brightness, contrast, saturation, hue = params["amounts"].to(input)[:, :, None, None, None]
        steps = (
            lambda images: images * (1 + brightness),
            lambda images: images.lerp(luma(images).mean(dim=(2, 3), keepdim=True), -contrast),
            lambda images: images.lerp(luma(images), -saturation),
            lambda images: _turn_hue(images, hue),
        )
        for index in params["order"].tolist():
            input = steps[index](input).clamp_(0, 1)
        return input


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    scaled = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sector = torch.where(value == red, green - blue, scaled) / chroma.clamp(min=1e-12) + 6 * turns
    phases = ((sector + offset) % 6 for offset in (5, 3, 1))
    return torch.cat([value - chroma * phase.minimum(4 - phase).clamp_(0, 1) for phase in phases], dim=1)


class Named(nn.Module):
    """Stands for another plugin's augmentation in a default view. The config builder puts the real one in."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name


class Normalize(K.IntensityAugmentationBase2D):
    """Standardise with ImageNet's mean and deviation, as inference does."""

    def __init__(self) -> None:
        super().__init__(p=1.0)
        self.mean = nn.Buffer(torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(IMAGENET_STD).view(3, 1, 1), persistent=False)

    def apply_transform(self, input: Tensor, params: Parameters, flags: Any, transform: Any = None) -> Tensor:
        return (input - self.mean.to(input)).div_(self.std.to(input))


class Erase(K.IntensityAugmentationBase2D):
    """Fill a random box with one value per channel (Zhong et al., AAAI 2020)."""

    ATTEMPTS = 16

    def __init__(
        self,
        p: Fraction = 0.5,
        area: tuple[Fraction, Fraction] = (0.02, 0.4),
        aspect: tuple[Positive, Positive] = (0.3, 1 / 0.3),
        log_aspect: bool = False,
        fill: tuple[Finite, Finite, Finite] = IMAGENET_MEAN,
    ) -> None:
        super().__init__(p=p)
        if area[0] > area[1] or aspect[0] > aspect[1]:
            raise ValueError("area and aspect are each [lowest, highest].")
        self.area, self.aspect, self.log_aspect, self.fill = area, aspect, log_aspect, fill
        self.colour = nn.Buffer(torch.tensor(fill, dtype=torch.float32).view(3, 1, 1), persistent=False)

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Parameters:
        count, _, height, width = batch_shape

        def uniform(low: float, high: float) -> Tensor:
            return torch.empty(count, self.ATTEMPTS, device=self.device).uniform_(low, high)

        area = uniform(*self.area) * (height * width)
        aspect = uniform(*map(math.log, self.aspect)).exp() if self.log_aspect else uniform(*self.aspect)
        heights, widths = (area * aspect).sqrt().round(), (area / aspect).sqrt().round()
        # All the attempts are drawn at once. The first that fits is used; if none does, the box is empty.
        fits, first = ((heights < height) & (widths < width)).max(dim=1, keepdim=True)
        box_height, box_width = heights.gather(1, first) * fits, widths.gather(1, first)
        top = (torch.rand_like(box_height) * (height - box_height + 1)).floor()
        left = (torch.rand_like(box_width) * (width - box_width + 1)).floor()
        return {"box": torch.cat([top, top + box_height, left, left + box_width], dim=1)}

    def apply_transform(self, input: Tensor, params: Parameters, flags: Any, transform: Any = None) -> Tensor:
        top, bottom, left, right = params["box"].to(input.device)[:, :, None, None, None].unbind(dim=1)
        rows = torch.arange(input.shape[2], device=input.device)[:, None]
        columns = torch.arange(input.shape[3], device=input.device)
        outside = ((rows < top) | (rows >= bottom)) | ((columns < left) | (columns >= right))
        return input.where(outside, self.colour.to(input))


def _normalizes_once(view: tuple[nn.Module, ...]) -> tuple[nn.Module, ...]:
    if sum(isinstance(step, Normalize) for step in view) != 1:
        raise ValueError("a view must include 'normalize' exactly once, or training would not match inference")
    return view


View = Annotated[tuple[Annotated[nn.Module, Kind("augmentation")], ...], AfterValidator(_normalizes_once)]
"""Augmentations in order, from images in 0 to 1 to the network's input."""

STANDARD_VIEW: View = (Flip(), PadCrop(), Normalize(), Erase())
TEST_VIEW: View = (Normalize(),)


def pipeline(view: View, device: torch.device) -> nn.Module:
    # Copies, since kornia's modules draw on the device that they were moved to, and remember their last draw.
    return nn.Sequential(*(copy.deepcopy(step).to(device) for step in view))
