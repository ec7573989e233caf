"""A ResNet encoder rewritten for inference: each batch norm is folded into the convolution before it."""

import copy
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.models.encoder import Encoder
from reidkit.models.resnet import ResNet

Module = TypeVar("Module", bound=nn.Module)


@torch.no_grad()
def folded(encoder: Encoder) -> Encoder:
    """A snapshot that gives the encoder's evaluation-mode features, or the encoder itself if it is no ResNet."""
    backbone: Any = encoder.backbone
    if type(backbone) is not ResNet:
        return encoder
    # cuDNN's fused convolutions are made for float16.
    half = torch.float16 if next(encoder.parameters()).is_cuda else torch.bfloat16
    dtype, parts = half if encoder.bf16 else torch.float32, {}
    part: Any
    for name, part in backbone.named_children():
        if name.endswith("stem"):
            first = FoldedConvolution(part.conv1, part.bn1, dtype, relu=encoder.architecture.stem_relu)
            parts[name] = nn.Sequential(first, part.maxpool)
        elif name.startswith("layer"):
            parts[name] = nn.Sequential(*(FoldedBlock(block, dtype) for block in part))
    snapshot = _with_parts(encoder, {"backbone": _with_parts(backbone, parts)})
    snapshot.half_type = half
    return snapshot


def in_float32(encoder: Encoder) -> Encoder:
    """The same layers and weights, run in full precision."""
    exact = copy.copy(encoder)
    exact.bf16 = False
    return exact


class FoldedConvolution(nn.Module):
    def __init__(self, convolution: nn.Conv2d, norm: Any, dtype: torch.dtype, *, relu: bool = True) -> None:
        super().__init__()
        # torch's fuse_conv_bn_weights rounds the bias otherwise, which would change what a stored recipe trains to.
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.weight = (convolution.weight * scale[:, None, None, None]).to(dtype, memory_format=torch.channels_last)
        self.bias, self.relu = (norm.bias - norm.running_mean * scale).to(dtype), relu
        self.geometry: Any = convolution.stride, convolution.padding, convolution.dilation, convolution.groups

    def forward(self, maps: Tensor, shortcut: Tensor | None = None) -> Tensor:
        maps = maps.to(self.weight.dtype)
        # The fused kernels want channels in eights, which the first layer's three are not.
        if self.relu and maps.shape[1] % 8 == 0 and _fuses(maps):
            if shortcut is None:
                return torch.cudnn_convolution_relu(maps, self.weight, self.bias, *self.geometry)
            return torch.cudnn_convolution_add_relu(maps, self.weight, shortcut, 1, self.bias, *self.geometry)
        maps = F.conv2d(maps, self.weight, self.bias, *self.geometry)
        maps = maps if shortcut is None else maps.add_(shortcut)
        return maps.relu_() if self.relu else maps


class FoldedBlock(nn.Module):
    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()
        pairs = [(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in "123" if hasattr(block, f"conv{n}")]
        *early, self.last = (FoldedConvolution(*pair, dtype) for pair in pairs)
        self.early, detour = nn.Sequential(*early), block.downsample
        self.shortcut = FoldedConvolution(detour[0], detour[1], dtype, relu=False) if detour else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.last(self.early(maps), self.shortcut(maps))


def _fuses(maps: Tensor) -> bool:
    return maps.is_cuda and maps.dtype == torch.float16 and torch.backends.cudnn.enabled and not torch.version.hip


def _with_parts(module: Module, parts: dict[str, Any]) -> Module:
    other = copy.copy(module)
    other._modules = {**module._modules, **parts}
    return other
