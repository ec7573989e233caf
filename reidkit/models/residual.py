"""A ResNet's layers, with torchvision's names and random draws. Importing torchvision takes as long as torch itself."""

from collections import OrderedDict

from torch import Tensor, nn


class BasicBlock(nn.Module):
    """Two 3x3 convolutions beside a shortcut."""

    expansion = 1

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalised_convolution(channels, width, 3, stride)
        self.conv2, self.bn2 = _normalised_convolution(width, width, 3)
        self.downsample = _downsample(channels, width, stride)

    def forward(self, maps: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        return residual.add_(maps if self.downsample is None else self.downsample(maps)).relu_()


class Bottleneck(nn.Module):
    """A 3x3 convolution, which takes the stride, between two of 1x1, beside a shortcut."""

    expansion = 4

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalised_convolution(channels, width, 1)
        self.conv2, self.bn2 = _normalised_convolution(width, width, 3, stride)
        self.conv3, self.bn3 = _normalised_convolution(width, width * self.expansion, 1)
        self.downsample = _downsample(channels, width * self.expansion, stride)

    def forward(self, maps: Tensor) -> Tensor:
        residual = self.bn1(self.conv1(maps)).relu_()
        residual = self.bn3(self.conv3(self.bn2(self.conv2(residual)).relu_()))
        return residual.add_(maps if self.downsample is None else self.downsample(maps)).relu_()


DESIGNS: dict[int, tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]] = {
    18: (BasicBlock, (2, 2, 2, 2)),
    34: (BasicBlock, (3, 4, 6, 3)),
    50: (Bottleneck, (3, 4, 6, 3)),
    101: (Bottleneck, (3, 4, 23, 3)),
}
"""By depth: the block, and how many of them each stage has."""


def resnet_layers(depth: int) -> tuple[list[nn.Sequential], tuple[int, ...]]:
    """Return the stem and the four stages with He's initialisation, and the channels that each puts out."""
    block, counts = DESIGNS[depth]
    conv1, bn1 = _normalised_convolution(3, 64, 7, 2)
    stem = OrderedDict(conv1=conv1, bn1=bn1, relu=nn.ReLU(inplace=True), maxpool=nn.MaxPool2d(3, 2, 1))
    layers, widths = [nn.Sequential(stem)], [64]
    for stage, count in enumerate(counts):
        width = 64 * 2**stage
        first = block(widths[-1], width, stride=2 if stage else 1)
        widths.append(width * block.expansion)
        layers.append(nn.Sequential(first, *(block(widths[-1], width, stride=1) for _ in range(count - 1))))
    nn.Linear(widths[-1], 1000)  # ImageNet's classifier is not kept, but a seed's weights depend on its draws.
    for module in nn.ModuleList(layers).modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return layers, tuple(widths)


def _normalised_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs)


def _downsample(inputs: int, outputs: int, stride: int) -> nn.Sequential | None:
    changes = stride > 1 or inputs != outputs
    return nn.Sequential(*_normalised_convolution(inputs, outputs, 1, stride)) if changes else None
