"""Images to embeddings: a backbone, a head and a BNNeck."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from reidkit.errors import UsageError
from reidkit.models.backbone import Backbone
from reidkit.models.batch_norm import GroupedBatchNorm, Grouping, group_batch_norms, neck
from reidkit.models.discriminant import DiscriminantHead
from reidkit.models.groups import Shares, group_shares, group_sizes, interleave, own_part, spans_processes
from reidkit.models.heads import Head, ModalityCentring, PoolingHead, PoolingName, Tokens, average
from reidkit.models.recomputing import Budget, Recomputation, Saving, statistics_still
from reidkit.options import Count, Natural, Weight
from reidkit.utils.device import Runtime
from reidkit.utils.distributed import current_world

logger = logging.getLogger(__name__)

OPTIONAL_PARTS = ("backbone.infrared_stem.", "backbone.non_local.", "pooling.", "centring.", "neck.")
"""Those that an `Architecture` adds or leaves out."""


@dataclass(frozen=True)
class Architecture:
    """The options on top of a backbone. Each is a `model.*` key of the config."""

    pooling: PoolingName = "average"
    neck: Literal["bn", "none"] = "bn"
    """Whether the embedding passes through a BNNeck (Luo et al., CVPRW 2019)."""
    neck_deviation: Weight = 0.0
    """The standard deviation of the BNNeck's initial scale, around 1."""
    bn_group_size: Natural = 0
    """This many images share batch-norm statistics. 0 is the whole batch."""
    two_stems: bool = False
    """Whether infrared images have a stem of their own, as in AGW (Ye et al., TPAMI 2021)."""
    non_local: Natural = 0
    """The inner width of AGW's non-local blocks, which is 1 in its code. 0 is no blocks."""
    stem_relu: bool = True
    layers: tuple[Natural, ...] = ()
    """The layers that are pooled and concatenated, by default the last alone. A ResNet's stem is 0."""
    stripes: Count = 1
    """Each map is cut into this many horizontal stripes, which are pooled apart."""
    columns: Count = 1
    """Each stripe is cut into this many cells, which makes a grid."""
    tokens: Tokens = "patches"
    """Whether a vision transformer gives its pooled patches, its class token or both."""
    centring: bool = False
    """Whether each modality's running mean is subtracted before the BNNeck."""
    projection: Natural = 0
    """If set, a `DiscriminantHead` of this width takes the place of pooling. The method has to fit it."""
    second_look: Annotated[float, Field(ge=0, le=4)] = 0.0
    """If set, evaluation also looks at a mirrored copy of this many times the size, and averages the maps."""

    def __post_init__(self) -> None:
        if self.bn_group_size == 1:
            raise ValueError("bn_group_size must be at least 2, or 0 for the whole batch.")
        if 0 < self.second_look < 0.5:
            raise ValueError("second_look must be at least 0.5, or 0 for none.")
        if len(set(self.layers)) < len(self.layers):
            raise ValueError("layers must not name a layer twice.")

    def head(self, widths: Sequence[int]) -> Head:
        """Build the head for chosen maps that have these numbers of channels."""
        if self.projection:
            return DiscriminantHead(widths, self.projection)
        class_tokens = {"patches": 0, "both": len(widths) // 2, "class": len(widths)}[self.tokens]
        return PoolingHead(widths, self.pooling, (self.stripes, self.columns), class_tokens)


class Features(NamedTuple):
    """An encoder's float32 outputs for one batch. Visible rows come first."""

    embedding: Tensor
    """The (N, width) features after the BNNeck, which are not of unit length."""
    pooled: Tensor
    """The (N, width) features before the BNNeck, on which a triplet loss usually works."""
    levels: list[Tensor]
    """The (N, C) average of each of the backbone's maps but the last, if they were asked for."""


class Encoder(nn.Module):
    """A ReID network: a backbone, a head, centring by modality if it is asked for, and a BNNeck.

    With `bf16` the backbone runs in bfloat16, and all that follows it in float32. `use` offers float16 too.
    """

    def __init__(self, backbone: Backbone, architecture: Architecture = Architecture(), *, bf16: bool = False) -> None:
        super().__init__()
        self.architecture, self.bf16 = architecture, bf16
        self.half_type = self.training_type = torch.bfloat16
        """The backbone's types under `bf16`, in evaluation mode and in training mode."""
        self.world = current_world()
        self.backbone, self.chosen = backbone, backbone.select(architecture.layers, architecture.tokens)
        self.pooling = architecture.head([backbone.widths[place] for place in self.chosen])
        self.centring = ModalityCentring(self.width) if architecture.centring else None
        self.neck = neck(self.width, architecture.neck_deviation) if architecture.neck == "bn" else nn.Identity()
        if architecture.non_local:
            backbone.add_non_local(architecture.non_local)
        if not architecture.stem_relu:
            for name in [name for name, layer in backbone.stem.named_children() if isinstance(layer, nn.ReLU)]:
                setattr(backbone.stem, name, nn.Identity())
        self.grouping, self.neck_grouping, self.stem_groupings = Grouping(), Grouping(), (Grouping(), Grouping())
        self.budget: Budget | None = None
        self.recomputation = Recomputation([self.grouping, *self.stem_groupings])
        if architecture.two_stems:
            if not list(backbone.stem.parameters()):
                raise UsageError("This backbone has no separate stem to double. Set model.two_stems=false.")
            backbone.infrared_stem = copy.deepcopy(backbone.stem)
            for stem, grouping in zip(self._stems(), self.stem_groupings, strict=True):
                group_batch_norms(stem, grouping)
        group_batch_norms(backbone, self.grouping)
        group_batch_norms(self, self.neck_grouping)
        self.to(memory_format=torch.channels_last)

    @property
    def head(self) -> Head:
        """The head, whose tensors stored files know by the name `pooling`."""
        return self.pooling

    @property
    def width(self) -> int:
        """The length of an embedding."""
        return self.head.width

    def use(self, runtime: Runtime) -> Self:
        """Compute in the runtime's precision. Training in float16 needs a scaled loss, as `ScheduledOptimizer` has."""
        # Running statistics may not keep activations within float16. Folding tries it, and falls back on this network.
        types = (torch.float32, torch.float16) if runtime.precision == "fp16" else (torch.bfloat16, torch.bfloat16)
        self.bf16, (self.half_type, self.training_type) = runtime.bf16, types
        return self

    def limit(self, budget: Budget) -> Self:
        """From now on, a pass that is too large for the budget computes its activations again in the backward pass."""
        self.budget = budget
        self.recomputation.reach(self.backbone.blocks())
        return self

    def add_source_norms(self) -> None:
        """Give source images their own copy of every batch norm (Chang et al., CVPR 2019)."""
        for layer in [layer for layer in self.modules() if isinstance(layer, GroupedBatchNorm)]:
            layer.add_source_copy()

    def target_state(self) -> dict[str, Tensor]:
        """Return the tensors that inference needs, which leaves out the batch norms of source images."""
        return {name: tensor for name, tensor in self.state_dict().items() if ".source." not in name}

    def inherit(self, state: Mapping[str, Tensor]) -> None:
        """Take over another encoder's tensors. One stem serves as both.

        A part that the two architectures do not share is left out with a warning. Any other misfit is an error.
        """
        own, unused = self.state_dict(), tuple(f"backbone.{prefix}" for prefix in self.backbone.heads)
        state = {name: value for name, value in state.items() if name in own or not name.startswith(unused)}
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
        """Encode normalised (N, 3, H, W) images of either modality or both, as one batch.

        `levels` asks for the earlier maps' averages too, and `source` marks images of a labelled source set.
        """
        given = {index: images for index, images in enumerate((visible, infrared)) if images is not None}
        batches = [images.contiguous(memory_format=torch.channels_last) for images in given.values()]
        sizes = [len(images) for images in batches]
        shares = group_shares(sizes, self.architecture.bn_group_size if self.training else 0)
        self.neck_grouping.sizes, self.neck_grouping.source = group_sizes(shares), source
        pool = self._pool_together if self.training and self.world.size > 1 else self._pool
        pooled, *earlier = pool(list(given), batches, shares, levels, source)
        outputs = [*self._embed(pooled, _infrared_rows(list(given), shares, pooled.device), source), *earlier]
        if len(shares[0]) > 1 and len(batches) > 1:
            order = interleave(torch.arange(sum(sizes), device=pooled.device).split(sizes), shares).argsort()
            outputs = [output[order] for output in outputs]
        return Features(outputs[0], outputs[1], outputs[2:])

    def mixed(self, images: Tensor, infrared: Tensor) -> Features:
        """Encode (N, 3, H, W) images in evaluation mode, given the boolean (N,) mask of the infrared ones.

        No shape depends on the mask, so this can be exported. In exchange, each image passes through both stems.
        """

        def stem(images: Tensor) -> Tensor:
            maps = self.backbone.stem(images)
            if not self.architecture.two_stems:
                return maps
            return self.backbone.infrared_stem(images).where(infrared[:, None, None, None], maps)

        return Features(*self._embed(self._describe(stem, [images], infrared)[0], infrared), [])

    def _autocast(self, inputs: Tensor) -> torch.autocast:
        dtype = self.training_type if self.training else self.half_type
        enabled = self.bf16 and dtype != torch.float32
        # A cached cast of the weights would go stale in a replayed CUDA graph.
        return torch.autocast(inputs.device.type, dtype if enabled else None, enabled=enabled, cache_enabled=False)

    def _describe(
        self, stem: Callable[..., Tensor], batches: list[Tensor], infrared: Tensor, levels: bool = False
    ) -> list[Tensor]:
        """Run the backbone and the head. `stem` takes the batches, and returns one tensor for all of them."""

        def look(batches: list[Tensor]) -> list[Tensor]:
            with self._autocast(batches[0]):
                first = stem(*batches)
                return [first, *self.backbone(first)][-len(self.backbone.widths) :]

        maps = look(batches)
        if (scale := self.architecture.second_look) and not self.training:
            others = look([_mirrored(each, [round(scale * side) for side in each.shape[2:]]) for each in batches])
            for place in self.chosen:
                maps[place] = (maps[place].float() + _mirrored(others[place].float(), maps[place].shape[2:])) / 2
        return [self.head([maps[place] for place in self.chosen], infrared), *map(average, maps[:-1] if levels else ())]

    def _embed(self, pooled: Tensor, infrared: Tensor, source: bool = False) -> tuple[Tensor, Tensor]:
        if self.centring is not None:
            pooled = self.centring(pooled, infrared, update=not source)
        return self.neck(pooled), pooled

    def _pool(
        self, modalities: list[int], batches: list[Tensor], shares: Shares, levels: bool, source: bool
    ) -> list[Tensor]:
        """The head's output and then any earlier maps' averages, with their rows interleaved."""
        if self.budget is None:
            return self._pass(modalities, batches, shares, levels, source)
        saving = self.budget.saving(group_sizes(shares)) if torch.is_grad_enabled() else Saving()
        self.recomputation.by_block.on = saving.blocks
        if not saving.groups:
            return self._pass(modalities, batches, shares, levels, source)
        outputs, pieces = [], [batch.split(share) for batch, share in zip(batches, shares, strict=True)]
        for number, group in enumerate(zip(*pieces, strict=True)):
            # The first group alone sets the running statistics.
            with statistics_still(self.backbone, number > 0):
                own = [[len(each)] for each in group]
                outputs.append(self._pass(modalities, list(group), own, levels, source, recomputed=True))
        return [torch.cat(list(each)) for each in zip(*outputs, strict=True)]

    def _pass(
        self,
        modalities: list[int],
        batches: list[Tensor],
        shares: Shares,
        levels: bool,
        source: bool,
        recomputed: bool = False,
    ) -> list[Tensor]:
        self.grouping.sizes, self.grouping.source = group_sizes(shares), source
        for index, share in zip(modalities, shares, strict=True):
            self.stem_groupings[index].sizes, self.stem_groupings[index].source = share, source

        def stem(*batches: Tensor) -> Tensor:
            if not self.architecture.two_stems:
                return self.backbone.stem(interleave(batches, shares))
            pairs = zip(modalities, batches, strict=True)
            return interleave([self._stems()[index](each) for index, each in pairs], shares)

        def describe(*batches: Tensor) -> list[Tensor]:
            return self._describe(stem, list(batches), _infrared_rows(modalities, shares, batches[0].device), levels)

        return self.recomputation(self.backbone, describe, *batches) if recomputed else describe(*batches)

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


def _mirrored(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps.flip(3), tuple(size), mode="bilinear")


def _infrared_rows(modalities: Sequence[int], shares: Shares, device: torch.device) -> Tensor:
    """Which rows of the interleaved batch are infrared."""
    pairs = zip(modalities, shares, strict=True)
    return interleave([torch.full((sum(share),), bool(index), device=device) for index, share in pairs], shares)
