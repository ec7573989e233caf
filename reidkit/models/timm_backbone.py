"""Any timm model as a backbone. timm takes seconds to load and few runs need it, so it is imported late."""

import difflib
import functools
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import torch
from pydantic import Field, StrictFloat, StrictInt
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD
from reidkit.errors import UsageError
from reidkit.models.backbone import Backbone, blocks_of
from reidkit.models.heads import Tokens

Argument = Annotated[StrictInt | StrictFloat | bool | str | tuple[int, ...], Field(union_mode="left_to_right")]
Arguments = dict[str, Argument]

ANY_SIZE = {"dynamic_img_size": True, "dynamic_img_pad": True}
"""With these, a ViT pads an image to whole patches and resamples its position embeddings to fit."""
FINE_TUNING = {
    "name": "adamw",
    "lr": 3.5e-4,
    "backbone_factor": 0.1,
    "layer_decay": 0.8,
    "decay_norms_and_biases": False,
}
"""The usual way to fine-tune a transformer. Adam at a ResNet's learning rate wipes out its pretraining."""
FAILURES = (AssertionError, RuntimeError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
"""timm's families have no common way to refuse an input."""


class TimmBackbone(Backbone):
    """Any timm model, with the pretrained weights of its tag or of its default tag.

    `arguments` go to `timm.create_model`. Layers are numbered from 0, as in the model's `feature_info`.
    """

    net: Any

    def __init__(self, variant: str, arguments: Arguments | None = None) -> None:
        super().__init__()
        self.variant, self.arguments = variant, dict(arguments or {})
        self.net = _create(variant, self.arguments)
        card = self.net.pretrained_cfg
        self.imagenet = card.get("hf_hub_id")
        self.stem = Restandardize(card["mean"], card["std"])
        self.widths = (self.net.num_features,)
        self.layers: list[int] = []
        self.tokens: Tokens = "patches"
        heads = card.get("classifier") or ()
        self.heads = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))

    @staticmethod
    def stage_defaults(variant: str, arguments: Arguments | None = None) -> dict[str, Any]:
        """Return the keys that suit this model in every stage, in place of a recipe's for a ResNet."""
        class_token, batch_norm = _traits(variant, tuple((arguments or {}).items()))
        tokens = "both" if class_token else "patches"
        # GeM drops negative activations, which most of these models have.
        model = {"pooling": "average", "tokens": tokens, "two_stems": False, "non_local": 0, "second_look": 0.0}
        optimizer = {} if batch_norm else FINE_TUNING
        return {f"model.{key}": model[key] for key in model} | {f"optimizer.{key}": optimizer[key] for key in optimizer}

    def select(self, layers: Sequence[int], tokens: Tokens) -> list[int]:
        if tokens != "patches" and not _has_class_token(self.net):
            raise UsageError(f"model.variant={self.variant} has no class token. Set model.tokens=patches.")
        if layers and not hasattr(self.net, "forward_intermediates"):
            raise UsageError(f"model.variant={self.variant} gives only its last layer. Set model.layers=[].")
        if layers and max(layers) > (last := len(self.net.feature_info) - 1):
            raise UsageError(f"model.layers names layer {max(layers)}, and the last is {last}.")
        self.layers, self.tokens = sorted(layers), tokens
        widths = [self.net.feature_info[layer]["num_chs"] for layer in self.layers] or [self.net.num_features]
        self.widths = widths * (2 if tokens == "both" else 1)
        return list(range(len(self.widths)))

    def forward(self, stem_output: Tensor) -> list[Tensor]:
        """Return the chosen layers' maps, and then their class tokens as maps of one position."""
        try:
            return self._maps(self.net, stem_output)
        except FAILURES as error:
            if self._takes(self.arguments, size := tuple(stem_output.shape[2:])):
                raise  # The cause is not the model, but for instance a lack of memory.
            raise UsageError(self._refusal(size, error)) from None

    def depths(self) -> dict[str, int]:
        from timm.models import group_parameters

        matcher = getattr(self.net, "group_matcher", None)
        groups: Any = group_parameters(self.net, matcher(coarse=False), reverse=True) if matcher else {}
        top = max(groups.values(), default=0)
        return {f"net.{name}": groups.get(name, top) for name, _ in self.net.named_parameters()}

    def blocks(self) -> list[nn.Module]:
        return [block for child in self.net.children() for block in blocks_of(child)]

    def undecayed(self) -> list[Tensor]:
        names: Any = getattr(self.net, "no_weight_decay", set)()
        return [value for name, value in self.net.named_parameters() if name in names]

    def rename(self, key: str) -> str:
        return key if key.startswith(self.heads) else f"net.{key}"

    def adapt(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The family's own filter converts the authors' names, and resamples positions to `img_size`."""
        from timm.models import model_entrypoint

        if any(key not in tensors or tensors[key].shape != own.shape for key, own in self.net.state_dict().items()):
            family = sys.modules[model_entrypoint(self.net.pretrained_cfg["architecture"]).__module__]
            with suppress(*FAILURES):  # The caller names the tensors that still do not fit.
                tensors = family.checkpoint_filter_fn(dict(tensors), self.net)
        return super().adapt(tensors)

    def _maps(self, net: Any, images: Tensor) -> list[Tensor]:
        pairs: list[tuple[Tensor, Any]]
        if self.layers:
            options = {"norm": True, "stop_early": True, "intermediates_only": True}
            options |= {} if self.tokens == "patches" else {"return_prefix_tokens": True}
            found = net.forward_intermediates(images, indices=self.layers, **options)
            pairs = [(each, None) for each in found] if self.tokens == "patches" else found
        else:
            pairs = [_last_map(net, images)]
        maps = [] if self.tokens == "class" else [patches for patches, _ in pairs]
        maps += [] if self.tokens == "patches" else [prefix[:, 0, :, None, None] for _, prefix in pairs]
        if [(each.ndim, each.shape[1]) for each in maps] != [(4, width) for width in self.widths]:
            raise ValueError("its features are not maps of the width that it declares")
        return maps

    @torch.no_grad()
    def _takes(self, arguments: Arguments, size: Sequence[int]) -> bool:
        """Whether the model, built with these arguments, loads these weights and works at this size."""
        try:
            other = TimmBackbone(self.variant, arguments).eval()
            other.load_state_dict(other.adapt(self.net.state_dict()), strict=False)
            self._maps(other.net, torch.zeros(1, 3, *size))
        except (*FAILURES, UsageError):
            return False
        return True

    def _refusal(self, size: tuple[int, ...], error: Exception) -> str:
        """Each piece of advice has been tried."""
        own, arguments = self.net.pretrained_cfg["input_size"][1:], self.arguments
        if self._takes(arguments | {"img_size": size}, size):
            advice = f"Set data.size={list(size)}, and add img_size: {list(size)} to model.arguments."
        elif self._takes(arguments, own):
            advice = f"It does take data.size={list(own)}."
        else:
            advice = "Choose another model.variant."
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return f"model.variant={self.variant} cannot serve for images of {size[0]}x{size[1]}: {cause}. {advice}"


def _create(variant: str, arguments: Arguments) -> Any:
    import timm

    if loading := sorted(key for key in arguments if key.startswith(("pretrained", "checkpoint"))):
        raise UsageError(f"model.arguments cannot hold {loading[0]}, which may load a pickle. Use model.weights.")
    create: Any = functools.partial(timm.create_model, variant, num_classes=0)
    with suppress(*FAILURES):  # Only some families know these arguments.
        return create(**ANY_SIZE | arguments)
    try:
        return create(**{key: value for key, value in arguments.items() if value or key not in ANY_SIZE})
    except FAILURES as error:
        nearest = difflib.get_close_matches(variant, timm.list_models() + timm.list_pretrained(), n=1)
        hint = f" Did you mean '{nearest[0]}'?" if nearest and nearest != [variant] else ""
        raise UsageError(f"timm cannot make model.variant={variant}: {error}.{hint}") from None


@functools.cache
def _traits(variant: str, arguments: tuple[tuple[str, Argument], ...]) -> tuple[bool, bool]:
    """Whether the model has a class token, and whether it is a convolutional network with batch norm."""
    with torch.random.fork_rng([]):
        net = _create(variant, dict(arguments))
    kinds = {kind for kind in (_BatchNorm, nn.LayerNorm) for layer in net.modules() if isinstance(layer, kind)}
    return _has_class_token(net), kinds == {_BatchNorm}


def _has_class_token(net: Any) -> bool:
    return getattr(net, "cls_token", None) is not None and getattr(net, "num_prefix_tokens", 0) > 0


def _last_map(net: Any, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """The last layer as (N, C, H, W), and any tokens that precede its patches as (N, tokens, C)."""
    features = net.forward_features(images)
    if not torch.is_tensor(features):
        raise ValueError("it has several outputs, and no single feature map")
    if features.ndim != 3:
        last = getattr(net, "output_fmt", "NCHW") == "NHWC" or features.shape[1] != net.num_features
        return features.permute(0, 3, 1, 2) if last else features, None
    prefix = getattr(net, "num_prefix_tokens", 0)
    patches, grid_of = features[:, prefix:].mT, getattr(getattr(net, "patch_embed", None), "dynamic_feat_size", None)
    rows, columns = grid_of(images.shape[2:]) if grid_of else (0, 0)
    # Without a known grid the patches make one column, in reading order, which can still be cut into stripes.
    grid = (rows, columns) if rows * columns == patches.shape[2] else (-1, 1)
    return patches.unflatten(2, grid), features[:, :prefix]


class Restandardize(nn.Module):
    """From ImageNet's standardisation, which every view applies, to the one that the model was trained with."""

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        given_mean, given_std, own_mean, own_std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD, mean, std])[
            ..., None, None
        ]
        self.scale = nn.Buffer(given_std / own_std, persistent=False)
        self.shift = nn.Buffer((given_mean - own_mean) / own_std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift
