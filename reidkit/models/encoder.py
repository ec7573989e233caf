"""Images to embeddings: a backbone, pooling and a neck."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from reidkit.errors import UsageError
from reidkit.models.batch_norm import GroupedBatchNorm, Grouping, group_batch_norms, neck
from reidkit.models.groups import Shares, group_shares, group_sizes, interleave, own_part, spans_processes
from reidkit.models.pooling import Pooling, PoolingName, average
from reidkit.options import Natural, Weight
from reidkit.utils.distributed import current_world

logger = logging.getLogger(__name__)

OPTIONAL_PARTS = ("backbone.infrared_stem.", "backbone.non_local.", "pooling.", "neck.")
"""Those that an `Architecture` adds or leaves out."""


class Backbone(nn.Module):
    """A stem followed by stages. A plugin's backbone subclasses this."""

    stem: nn.Module
    infrared_stem: nn.Module
    """Added by an encoder with two stems."""
    widths: Sequence[int]
    """The channels of the stem's output, if it makes features, then of each stage's."""
    imagenet: str | None = None
    """The Hugging Face repository whose model.safetensors holds its ImageNet weights."""
    heads: tuple[str, ...] = ()
    """The prefixes of the ImageNet classifier's tensors, which a file may hold and an encoder has no use for."""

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
        self.half_type, self.world = torch.bfloat16, current_world()
        self.backbone = backbone
        self.pooling = Pooling(architecture.pooling)
        self.neck = neck(self.width, architecture.neck_deviation) if architecture.neck == "bn" else nn.Identity()
        if architecture.non_local:
            backbone.add_non_local(architecture.non_local)
        if not architecture.stem_relu:
            for name in [name for name, layer in backbone.stem.named_children() if isinstance(layer, nn.ReLU)]:
                setattr(backbone.stem, name, nn.Identity())
        self.grouping, self.neck_grouping, self.stem_groupings = Grouping(), Grouping(), (Grouping(), Grouping())
        if architecture.two_stems:
            if not list(backbone.stem.parameters()):
                raise UsageError("This backbone has no separate stem to double. Set model.two_stems=false.")
            backbone.infrared_stem = copy.deepcopy(backbone.stem)
            for stem, grouping in zip(self._stems(), self.stem_groupings, strict=True):
                group_batch_norms(stem, grouping)
        group_batch_norms(backbone, self.grouping)
        group_batch_norms(self, self.neck_grouping)
        self.to(memory_format=torch.channels_last)

    def add_source_norms(self) -> None:
        """Give source images their own copy of every batch norm (Chang et al., CVPR 2019)."""
        for layer in [layer for layer in self.modules() if isinstance(layer, GroupedBatchNorm)]:
            layer.add_source_copy()

    def target_state(self) -> dict[str, Tensor]:
        """The tensors that inference needs."""
        return {name: tensor for name, tensor in self.state_dict().items() if ".source." not in name}

    def inherit(self, state: Mapping[str, Tensor]) -> None:
        """Take over another encoder's tensors. One stem serves as both.

        A part that the two architectures do not share is left out with a warning. Any other misfit is an error.
        """
        own = self.state_dict()
        misfits = [name for name, value in state.items() if name not in own or own[name].shape != value.shape]
        if foreign := [name for name in misfits if not name.startswith(OPTIONAL_PARTS)]:
            raise UsageError(
                f"The weights do not fit this encoder: {len(foreign)} tensors are extra or of another shape, "
                f"such as {foreign[0]}."
            )
        if dropped := tuple(part for part in OPTIONAL_PARTS if any(name.startswith(part) for name in misfits)):
            names = ", ".join(part.removesuffix(".") for part in dropped)
            logger.warning("The weights of %s are left out, since this architecture differs there.", names)
        doubled = {name.replace("backbone.stem.", "backbone.infrared_stem."): value for name, value in state.items()}
        offered = doubled | dict(state)
        self.load_state_dict({name: offered[name] for name in offered if not name.startswith(dropped)}, strict=False)

    def forward(
        self,
        visible: Tensor | None = None,
        infrared: Tensor | None = None,
        *,
        levels: bool = False,
        source: bool = False,
    ) -> Features:
        """Encode normalised images of either modality or both, as one batch."""
        given = {index: images for index, images in enumerate((visible, infrared)) if images is not None}
        batches = [images.contiguous(memory_format=torch.channels_last) for images in given.values()]
        sizes = [len(images) for images in batches]
        shares = group_shares(sizes, self.architecture.bn_group_size if self.training else 0)
        self.neck_grouping.sizes, self.neck_grouping.source = group_sizes(shares), source
        pool = self._pool_together if self.training and self.world.size > 1 else self._pool
        pooled, *earlier = pool(list(given), batches, shares, levels, source)
        outputs = [self.neck(pooled), pooled, *earlier]
        if len(shares[0]) > 1 and len(batches) > 1:
            order = interleave(torch.arange(sum(sizes), device=pooled.device).split(sizes), shares).argsort()
            outputs = [output[order] for output in outputs]
        return Features(outputs[0], outputs[1], outputs[2:])

    def _pool(
        self, modalities: list[int], batches: list[Tensor], shares: Shares, levels: bool, source: bool
    ) -> list[Tensor]:
        """The pooled last map and then any earlier ones, with their rows interleaved."""
        self.grouping.sizes, self.grouping.source = group_sizes(shares), source
        for index, share in zip(modalities, shares, strict=True):
            self.stem_groupings[index].sizes, self.stem_groupings[index].source = share, source
        # A cached cast of the weights would go stale in a replayed CUDA graph.
        with torch.autocast(batches[0].device.type, self.half_type, enabled=self.bf16, cache_enabled=False):
            if self.architecture.two_stems:
                stem = interleave(
                    [self._stems()[index](each) for index, each in zip(modalities, batches, strict=True)], shares
                )
            else:
                stem = self.backbone.stem(interleave(batches, shares))
            maps = [stem, *self.backbone(stem)][-len(self.backbone.widths) :]
        return [self.pooling(maps[-1]), *(map(average, maps[:-1]) if levels else ())]

    def _pool_together(
        self, modalities: list[int], batches: list[Tensor], shares: Shares, levels: bool, source: bool
    ) -> list[Tensor]:
        """The same, with each process passing only its own part of the batch through the backbone."""
        for grouping in (self.grouping, *self.stem_groupings):
            grouping.world = self.world if spans_processes(shares, self.world) else None
        pooled = self._pool(modalities, *own_part(batches, shares, self.world), levels, source)
        sizes = [len(images) for images in batches]
        rows = torch.arange(sum(sizes), device=pooled[0].device).split(sizes)
        places, own = (
            interleave(rows, shares).argsort()[interleave(*own_part(rows, shares, self.world))],
            torch.cat(pooled, dim=1),
        )
        whole = self.world.total(own.new_zeros(sum(sizes), own.shape[1]).index_copy(0, places, own))
        return list(whole.split([each.shape[1] for each in pooled], dim=1))

    def _stems(self) -> tuple[nn.Module, nn.Module]:
        return self.backbone.stem, self.backbone.infrared_stem
