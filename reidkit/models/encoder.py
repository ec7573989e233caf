"""Images to embeddings: a backbone, pooling and a neck."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from reidkit.errors import UsageError
from reidkit.models.norm import GroupedBatchNorm, Grouping, group_batch_norms, neck
from reidkit.models.pooling import Pooling, PoolingName, average
from reidkit.options import Natural, Weight


class Backbone(nn.Module):
    """A stem followed by stages. A plugin's backbone subclasses this."""

    stem: nn.Module
    infrared_stem: nn.Module
    """Added by an encoder with two stems."""
    widths: Sequence[int]
    """The channels of the stem's output, if it makes features, then of each stage's."""
    imagenet: str | None = None
    """The Hugging Face repository whose model.safetensors holds its ImageNet weights."""

    def forward(self, stem_output: Tensor) -> list[Tensor]:
        """The feature map after each stage."""
        raise NotImplementedError

    def rename(self, key: str) -> str:
        """This module's name for a tensor of a pretrained file."""
        return key

    def add_non_local(self, width: int) -> None:
        raise UsageError("Only ResNets can take non-local blocks. Set model.non_local=0.")


@dataclass(frozen=True)
class Architecture:
    """The options on top of a backbone."""

    pooling: PoolingName = "average"
    neck: Literal["bn", "none"] = "bn"
    neck_deviation: Weight = 0.0
    """Of the neck's initial scale, around 1."""
    bn_group_size: Natural = 0
    """Images that share batch-norm statistics. 0 is the whole batch."""
    two_stems: bool = False
    """Whether infrared images have a stem of their own, as in AGW (Ye et al., TPAMI 2021)."""
    non_local: Natural = 0
    """The inner width of AGW's non-local blocks, which is 1 in its code. 0 is no blocks."""
    stem_relu: bool = True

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
        if architecture.non_local:
            backbone.add_non_local(architecture.non_local)
        if not architecture.stem_relu:
            for name in [name for name, layer in backbone.stem.named_children() if isinstance(layer, nn.ReLU)]:
                setattr(backbone.stem, name, nn.Identity())
        self.grouping, self.stem_groupings = Grouping(), (Grouping(), Grouping())
        if architecture.two_stems:
            if not list(backbone.stem.parameters()):
                raise UsageError("This backbone has no separate stem to double. Set model.two_stems=false.")
            backbone.infrared_stem = copy.deepcopy(backbone.stem)
            for stem, grouping in zip(self._stems(), self.stem_groupings, strict=True):
                group_batch_norms(stem, grouping)
        group_batch_norms(self, self.grouping)
        self.to(memory_format=torch.channels_last)

    def add_source_norms(self) -> None:
        """Give source images their own copy of every batch norm (Chang et al., CVPR 2019)."""
        for layer in [layer for layer in self.modules() if isinstance(layer, GroupedBatchNorm)]:
            layer.add_source_copy()

    def target_state(self) -> dict[str, Tensor]:
        """The tensors that inference needs."""
        return {name: tensor for name, tensor in self.state_dict().items() if ".source." not in name}

    def inherit(self, state: Mapping[str, Tensor]) -> None:
        """Take over another encoder's tensors, as far as the two architectures agree."""
        doubled = {name.replace("backbone.stem.", "backbone.infrared_stem."): value for name, value in state.items()}
        own, offered = self.state_dict(), doubled | dict(state)
        fitting = {name: value for name, value in offered.items() if name in own and own[name].shape == value.shape}
        self.load_state_dict(fitting, strict=False)

    def forward(
        self,
        visible: Tensor | None = None,
        infrared: Tensor | None = None,
        *,
        levels: bool = False,
        source: bool = False,
    ) -> Features:
        """Encode normalised images of either spectrum or both, as one batch."""
        given = {index: images for index, images in enumerate((visible, infrared)) if images is not None}
        batches = [images.contiguous(memory_format=torch.channels_last) for images in given.values()]
        sizes = [len(images) for images in batches]
        shares = _shares(sizes, self.architecture.bn_group_size if self.training else 0)
        self.grouping.sizes, self.grouping.source = [sum(group) for group in zip(*shares, strict=True)], source
        for index, share in zip(given, shares, strict=True):
            self.stem_groupings[index].sizes, self.stem_groupings[index].source = share, source
        # A cached cast of the weights would go stale in a replayed CUDA graph.
        with torch.autocast(batches[0].device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            if self.architecture.two_stems:
                stem = _deal([self._stems()[index](each) for index, each in zip(given, batches, strict=True)], shares)
            else:
                stem = self.backbone.stem(_deal(batches, shares))
            maps = [stem, *self.backbone(stem)][-len(self.backbone.widths) :]
        pooled = self.pooling(maps[-1])
        outputs = [self.neck(pooled), pooled, *(map(average, maps[:-1]) if levels else ())]
        if len(shares[0]) > 1 and len(batches) > 1:
            order = _deal(torch.arange(sum(sizes), device=pooled.device).split(sizes), shares).argsort()
            outputs = [output[order] for output in outputs]
        return Features(outputs[0], outputs[1], outputs[2:])

    def _stems(self) -> tuple[nn.Module, nn.Module]:
        return self.backbone.stem, self.backbone.infrared_stem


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
