"""Images to embeddings: a backbone, pooling and a neck."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from reidkit.models.norm import Grouping, group_batch_norms, neck
from reidkit.models.pooling import Pooling, PoolingName, average
from reidkit.options import Natural, Weight


class Backbone(nn.Module):
    """A stem followed by stages. A plugin's backbone subclasses this."""

    stem: nn.Module
    widths: Sequence[int]
    """The channels of the stem's output, then of each stage's."""
    imagenet: str | None = None
    """The Hugging Face repository whose model.safetensors holds its ImageNet weights."""

    def forward(self, stem_output: Tensor) -> list[Tensor]:
        """The feature map after each stage."""
        raise NotImplementedError

    def rename(self, key: str) -> str:
        """This module's name for a tensor of a pretrained file."""
        return key


@dataclass(frozen=True)
class Architecture:
    """The options on top of a backbone."""

    pooling: PoolingName = "average"
    neck: Literal["bn", "none"] = "bn"
    neck_deviation: Weight = 0.0
    """Of the neck's initial scale, around 1."""
    bn_group_size: Natural = 0
    """Images that share batch-norm statistics. 0 is the whole batch."""

    def __post_init__(self) -> None:
        if self.bn_group_size == 1:
            raise ValueError("bn_group_size must be at least 2, or 0 for the whole batch.")


class Features(NamedTuple):
    """Visible rows come first."""

    embedding: Tensor
    """After the neck, not normalised."""
    pooled: Tensor
    """Before the neck."""
    levels: list[Tensor]
    """The averages of the earlier feature maps, if they were asked for."""


class Encoder(nn.Module):
    def __init__(self, backbone: Backbone, architecture: Architecture = Architecture(), *, bf16: bool = False) -> None:
        super().__init__()
        self.architecture, self.bf16, self.width = architecture, bf16, backbone.widths[-1]
        self.backbone = backbone
        self.pooling = Pooling(architecture.pooling)
        self.neck = neck(self.width, architecture.neck_deviation) if architecture.neck == "bn" else nn.Identity()
        self.grouping = Grouping()
        group_batch_norms(self, self.grouping)
        self.to(memory_format=torch.channels_last)

    def forward(
        self, visible: Tensor | None = None, infrared: Tensor | None = None, *, levels: bool = False
    ) -> Features:
        """Encode normalised images of either spectrum or both, as one batch."""
        batches = [images for images in (visible, infrared) if images is not None]
        sizes = [len(images) for images in batches]
        shares = _shares(sizes, self.architecture.bn_group_size if self.training else 0)
        self.grouping.sizes = [sum(group) for group in zip(*shares, strict=True)]
        # A cached cast of the weights would go stale in a replayed CUDA graph.
        with torch.autocast(batches[0].device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            stem = self.backbone.stem(_deal(batches, shares).contiguous(memory_format=torch.channels_last))
            maps = [stem, *self.backbone(stem)]
        pooled = self.pooling(maps[-1])
        outputs = [self.neck(pooled), pooled, *(map(average, maps[:-1]) if levels else ())]
        if len(shares[0]) > 1 and len(batches) > 1:
            order = _deal(torch.arange(sum(sizes), device=pooled.device).split(sizes), shares).argsort()
            outputs = [output[order] for output in outputs]
        return Features(outputs[0], outputs[1], outputs[2:])


def _shares(sizes: Sequence[int], group_size: int) -> list[list[int]]:
    """How many images of each batch go to each batch-norm group: an equal share, as on several GPUs."""
    groups = max(1, min(sum(sizes) // group_size, *sizes)) if group_size else 1
    return [[size // groups + (group < size % groups) for group in range(groups)] for size in sizes]


def _deal(batches: Sequence[Tensor], shares: Sequence[list[int]]) -> Tensor:
    """Join the batches, group by group."""
    if len(batches) == 1:
        return batches[0]
    groups = zip(*(batch.split(share) for batch, share in zip(batches, shares, strict=True)), strict=True)
    return torch.cat([piece for group in groups for piece in group])
