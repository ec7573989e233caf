"""Starting weights for a backbone. Anything short of a full match is an error."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reidkit.errors import UsageError
from reidkit.models.backbone import Backbone
from reidkit.models.encoder import Architecture, Encoder
from reidkit.utils.files import read_tensors

logger = logging.getLogger(__name__)

Weights = Literal["imagenet", "none"] | Path


class Uninitialised(TorchFunctionMode):
    """Layers built inside it skip the random draws of weights that a file is about to replace."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # kaiming_normal_ cannot be overridden itself, so the draw inside it is.
        if func in (nn.init.kaiming_uniform_, nn.init.uniform_, Tensor.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def starting_encoder(
    backbone: Backbone,
    architecture: Architecture = Architecture(),
    weights: Weights = "imagenet",
    *,
    bf16: bool = False,
) -> Encoder:
    """Build an encoder on the backbone, with its pretrained weights, a safetensors file's or none."""
    backbone.select(architecture.layers, architecture.tokens)
    whole_model = load_weights(backbone, weights)
    encoder = Encoder(backbone, architecture, bf16=bf16)
    encoder.inherit(whole_model)
    return encoder


def load_weights(backbone: Backbone, weights: Weights) -> dict[str, Tensor]:
    """Load ImageNet's, or a safetensors file in the backbone's usual naming, or a model that reidkit wrote.

    The last kind has a neck and more besides, so its tensors are returned.
    """
    if weights == "none":
        return {}
    path = _download(backbone) if weights == "imagenet" else Path(weights)
    tensors, description = read_tensors(path)
    if description:
        found = {key.removeprefix("backbone."): tensor for key, tensor in tensors.items()}
    else:
        found = backbone.adapt(tensors)
    wanted = {key: tensor for key, tensor in backbone.state_dict().items() if not key.endswith("num_batches_tracked")}
    unmatched = [key for key in wanted if key not in found or found[key].shape != wanted[key].shape]
    # A deeper network of the same family holds every tensor of a shallower one.
    parts = {key.split(".")[0] for key in wanted}
    unused = sorted(key for key in found.keys() - backbone.state_dict().keys() if not key.startswith(backbone.heads))
    unmatched += [key for key in unused if key.split(".")[0] in parts]
    if unmatched:
        raise UsageError(
            f"{path} does not fit model.backbone: {len(unmatched)} tensors are missing, extra or of another shape, "
            f"such as {unmatched[0]}."
        )
    if unused and not description and weights != "imagenet":
        names = ", ".join(sorted({key.split(".")[0] for key in unused}))
        logger.warning("%d tensors of %s are left out, since the backbone has no %s.", len(unused), path, names)
    backbone.load_state_dict({key: found[key] for key in wanted}, strict=False)
    return tensors if description else {}


def _download(backbone: Backbone) -> Path:
    import huggingface_hub  # Opening a trained model should not wait for it.

    if backbone.imagenet is None:
        raise UsageError("This backbone names no ImageNet weights. Set model.weights to a file, or to none.")
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(backbone.imagenet, "model.safetensors"), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(backbone.imagenet, "model.safetensors"))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise UsageError(
            f"Could not download the ImageNet weights ({type(error).__name__}). Fetch "
            f"https://huggingface.co/{backbone.imagenet}/resolve/main/model.safetensors elsewhere, "
            "and set model.weights to that file."
        ) from None
