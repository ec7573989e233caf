"""ResNets as backbones, with torchvision's V1 ImageNet weights that the papers start from."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from reidkit.models.backbone import Backbone
from reidkit.models.heads import Tokens
from reidkit.models.non_local import NonLocal
from reidkit.models.residual import resnet_layers

Stride = Literal[1, 2]


class ResNet(Backbone):
    """A ResNet (He et al., CVPR 2016). Layer 0 is its stem, and layers 1 to 4 are its stages."""

    heads: tuple[str, ...] = ("fc.",)

    def __init__(self, depth: int, last_stride: Stride) -> None:
        super().__init__()
        self.imagenet = f"timm/resnet{depth}.tv_in1k"
        (self.stem, self.layer1, self.layer2, self.layer3, self.layer4), self.widths = resnet_layers(depth)
        self.non_local = nn.ModuleDict()
        for module in self.layer4[0].modules():
            if isinstance(module, nn.Conv2d) and module.stride == (2, 2):
                module.stride = (last_stride, last_stride)

    def select(self, layers: Sequence[int], tokens: Tokens) -> list[int]:
        places = super().select(layers, tokens)
        for stage in range(max(places) + 1, len(self.widths)):
            delattr(self, f"layer{stage}")
            self.heads += (f"layer{stage}.", f"non_local.{stage}_")
        self.widths = self.widths[: max(places) + 1]
        return places

    def depths(self) -> dict[str, int]:
        depths = super().depths()
        return depths | {name: int(name.removeprefix("non_local.")[0]) for name in depths if "non_local." in name}

    def add_non_local(self, width: int) -> None:
        """After the last two blocks of the second stage and the last three of the third."""
        for stage, blocks in self._stages()[1:3]:
            for block in range(len(blocks))[-stage:]:
                self.non_local[f"{stage}_{block}"] = NonLocal(self.widths[stage], width)

    def forward(self, stem_output: Tensor) -> list[Tensor]:
        maps, current = [], stem_output
        for stage, blocks in self._stages():
            for index, block in enumerate(blocks):
                current = block(current)
                if f"{stage}_{index}" in self.non_local:
                    current = self.non_local[f"{stage}_{index}"](current)
            maps.append(current)
        return maps

    def rename(self, key: str) -> str:
        return f"stem.{key}" if key.startswith(("conv1.", "bn1.")) else key

    def _stages(self) -> list[tuple[int, nn.Sequential]]:
        return [(stage, getattr(self, f"layer{stage}")) for stage in range(1, len(self.widths))]


def resnet18(last_stride: Stride = 1) -> ResNet:
    """ResNet-18, 512 wide. It suits a CPU."""
    return ResNet(18, last_stride)


def resnet34(last_stride: Stride = 1) -> ResNet:
    """ResNet-34, 512 wide."""
    return ResNet(34, last_stride)


def resnet50(last_stride: Stride = 1) -> ResNet:
    """ResNet-50, 2048 wide. The papers use it."""
    return ResNet(50, last_stride)


def resnet101(last_stride: Stride = 1) -> ResNet:
    """ResNet-101, 2048 wide."""
    return ResNet(101, last_stride)


RESNETS = {"resnet18": resnet18, "resnet34": resnet34, "resnet50": resnet50, "resnet101": resnet101}
"""By their registered names."""
