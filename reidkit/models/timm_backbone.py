"""Any timm model as a backbone."""

import difflib
from typing import Annotated, Any

import torch
from pydantic import Field, StrictFloat, StrictInt
from torch import Tensor, nn

from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD
from reidkit.errors import UsageError
from reidkit.models.backbone import Backbone

Argument = Annotated[StrictInt | StrictFloat | bool | str, Field(union_mode="left_to_right")]


class TimmBackbone(Backbone):
    """Any timm model, as one stage. `imagenet` means the weights of its tag, or of its default tag."""

    net: Any

    def __init__(self, variant: str, arguments: dict[str, Argument] | None = None) -> None:
        import timm  # It takes seconds to load, and few runs need it.

        super().__init__()
        if loading := sorted(key for key in arguments or {} if key.startswith(("pretrained", "checkpoint"))):
            raise UsageError(f"model.arguments cannot hold {loading[0]}, which may load a pickle. Use model.weights.")
        try:
            net: Any = timm.create_model(variant, num_classes=0, **dict(arguments or {}))  # type: ignore[arg-type]
        except (RuntimeError, TypeError) as error:
            nearest = difflib.get_close_matches(variant, timm.list_models() + timm.list_pretrained(), n=1)
            hint = f" Did you mean '{nearest[0]}'?" if nearest and nearest != [variant] else ""
            raise UsageError(f"timm cannot make model.variant={variant}: {error}.{hint}") from None
        self.net, card = net, net.pretrained_cfg
        self.imagenet = card.get("hf_hub_id")
        self.stem = Restandardize(card["mean"], card["std"])
        self.widths = (self.net.num_features,)
        heads = card.get("classifier") or ()
        self.heads = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))

    def forward(self, stem_output: Tensor) -> list[Tensor]:
        try:
            features = self.net.forward_features(stem_output)
        except AssertionError as error:
            raise UsageError(
                f"This timm model has a fixed input size: {error} Set data.size to it or, for a ViT, set "
                "'model.arguments={dynamic_img_size: true}'."
            ) from None
        if features.ndim == 3:
            return [features[:, getattr(self.net, "num_prefix_tokens", 0) :].transpose(1, 2)[..., None]]
        return [features.permute(0, 3, 1, 2) if getattr(self.net, "output_fmt", "NCHW") == "NHWC" else features]

    def rename(self, key: str) -> str:
        return key if key.startswith(self.heads) else f"net.{key}"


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
