"""The ResNets of other projects, where they are not torchvision's."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from reidkit.models.backbone import Backbone
from reidkit.models.heads import Tokens
from reidkit.models.non_local import NonLocal
from reidkit.models.resnet import ResNet, Stride


class IBN(nn.Module):
    """Instance norm on the first half of the channels, and batch norm on the rest (Pan et al., ECCV 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.IN, self.BN = nn.InstanceNorm2d(channels // 2, affine=True), nn.BatchNorm2d(channels // 2)

    def forward(self, maps: Tensor) -> Tensor:
        first, second = maps.chunk(2, dim=1)
        return torch.cat([self.IN(first), self.BN(second)], dim=1)


class FastReIDResNet(ResNet):
    """FastReID's ResNet, for converted models. Its stem pools without padding, and `ibn` makes it IBN-Net-a."""

    def __init__(self, depth: Literal[18, 34, 50, 101] = 50, last_stride: Stride = 1, ibn: bool = False) -> None:
        super().__init__(depth, last_stride)
        self.stem.maxpool = nn.MaxPool2d(3, stride=2, ceil_mode=True)
        if ibn:
            self.imagenet = None
            for block in (*self.layer1, *self.layer2, *self.layer3):
                block.bn1 = IBN(block.bn1.num_features)

    def add_non_local(self, width: int) -> None:
        """As in AGW, but ResNet-101 has them after the last nine blocks of its third stage."""
        super().add_non_local(width)
        if "3_22" in self.non_local:
            self.non_local.update({f"3_{block}": NonLocal(self.widths[3], width) for block in range(14, 20)})


class TorchreidFC512(ResNet):
    """torchreid's resnet50_fc512, for converted models. Its last map is 1x1: the average, projected to 512."""

    def __init__(self, last_stride: Stride = 1) -> None:
        super().__init__(50, last_stride)
        self.projection = nn.Sequential(nn.Conv2d(self.widths[-1], 512, 1), nn.BatchNorm2d(512), nn.ReLU())
        self.widths, self.imagenet = (*self.widths, 512), None

    def forward(self, stem_output: Tensor) -> list[Tensor]:
        maps = super().forward(stem_output)
        return [*maps, self.projection(maps[-1].mean(dim=(2, 3), keepdim=True))]

    def select(self, layers: Sequence[int], tokens: Tokens) -> list[int]:
        return Backbone.select(self, layers, tokens)

    def _stages(self) -> list[tuple[int, nn.Sequential]]:
        return list(enumerate((self.layer1, self.layer2, self.layer3, self.layer4), start=1))
