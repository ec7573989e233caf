"""Checkpoints of other ReID code, as encoders that give that code's test-time features."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reidkit.data import Preprocessing
from reidkit.errors import UsageError
from reidkit.models.converters.projects import Project, Settings, recognise
from reidkit.models.converters.reading import read_checkpoint
from reidkit.models.encoder import Architecture, Encoder
from reidkit.registry import Registry

__all__ = ["Converted", "Settings", "convert_checkpoint"]

DEPTHS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101}
"""By the number of blocks in the third stage, and whether they are bottlenecks."""


class Converted(NamedTuple):
    encoder: Encoder
    backbone: dict[str, Any]
    """Its registered `name` and its `options`."""
    preprocessing: Preprocessing
    project: Project
    settings: Settings
    """All of them: those that were given, and the project's for the rest."""


def convert_checkpoint(path: Path, given: Settings, registry: Registry) -> Converted:
    """Every tensor that the original uses at test time must find its place, or the checkpoint is refused."""
    entry, tensors = read_checkpoint(path)
    if (project := recognise(entry, tensors)) is None:
        raise UsageError(
            f"{path} is not a ResNet of torchreid, FastReID, AGW, CAJ, ADCA, PGM, BMIL or OTLA. "
            f"Its first tensor is {next(iter(tensors))}."
        )
    state = _renamed(tensors, project)
    backbone = _backbone(state, project, path)
    settings = replace(project.settings, **{key: value for key, value in vars(given).items() if value is not None})
    if missing := [f"--{key.replace('_', '-')}" for key, value in vars(settings).items() if value is None]:
        raise UsageError(f"The tensors of {path} do not tell {' or '.join(missing)}. {project.hint}")
    assert settings.pooling and settings.size
    if min(settings.size) < 32:
        raise UsageError(f"--size takes a height and a width of at least 32, not {settings.size}.")
    _place_non_local(state)
    backbone["options"]["last_stride"] = settings.last_stride
    architecture = Architecture(
        pooling=settings.pooling,
        neck="bn" if "neck.weight" in state else "none",
        two_stems="backbone.infrared_stem.conv1.weight" in state,
        non_local=int(any(".non_local." in name for name in state)),
    )
    with torch.random.fork_rng([]):
        encoder = Encoder(registry.get("backbone", backbone["name"]).factory(**backbone["options"]), architecture)
    _load(encoder, state, f"{path} looks like a checkpoint of {project.name}, but")
    return Converted(encoder.eval(), backbone, Preprocessing(settings.size, project.interpolation), project, settings)


def _renamed(tensors: Mapping[str, Tensor], project: Project) -> dict[str, Tensor]:
    state = {}
    for name, tensor in tensors.items():
        if not (re.match(project.unused, name) or name.endswith("num_batches_tracked")):
            pattern = next((each for each in project.names if re.match(each, name)), None)
            state[re.sub(f"^{pattern}", project.names[pattern], name) if pattern else name] = tensor
    return state


def _blocks(state: Mapping[str, Tensor], prefix: str) -> int:
    return len({name.removeprefix(prefix).split(".")[0] for name in state if name.startswith(prefix)})


def _backbone(state: Mapping[str, Tensor], project: Project, path: Path) -> dict[str, Any]:
    depth = DEPTHS.get((_blocks(state, "backbone.layer3."), "backbone.layer1.0.conv3.weight" in state))
    if depth is None:
        raise UsageError(f"{path} looks like a checkpoint of {project.name}, but is no ResNet-18, 34, 50 or 101.")
    if project.backbone == "fastreid_resnet":
        return {"name": project.backbone, "options": {"depth": depth, "ibn": any(".IN." in name for name in state)}}
    return {"name": project.backbone or f"resnet{depth}", "options": {}}


def _place_non_local(state: dict[str, Tensor]) -> None:
    """Theirs are counted from 0, follow a stage's last blocks, and have three projections where ours have one."""
    for stage in (2, 3):
        count, blocks = _blocks(state, f"NL_{stage}."), _blocks(state, f"backbone.layer{stage}.")
        for index in range(count):
            old, new = f"NL_{stage}.{index}.", f"backbone.non_local.{stage}_{blocks - count + index}."
            for name in [name for name in state if name.startswith(old)]:
                part = name.removeprefix(old).replace("W.0.", "restore.").replace("W.1.", "norm.")
                state[new + part.replace("g.0.", "g.")] = state.pop(name)
            for kind in ("weight", "bias"):
                parts = [f"{new}{each}.{kind}" for each in ("theta", "phi", "g")]
                if all(name in state for name in parts):
                    state[f"{new}project.{kind}"] = torch.cat([state.pop(name) for name in parts])


def _load(encoder: Encoder, state: Mapping[str, Tensor], refusal: str) -> None:
    own = {name: each for name, each in encoder.state_dict().items() if not name.endswith("num_batches_tracked")}
    # Axes of length 1 are all that tells a linear layer from a 1x1 convolution.
    misfits = [name for name in own if name not in state or state[name].squeeze().shape != own[name].squeeze().shape]
    if misfits := sorted(state.keys() - own.keys()) + misfits:
        raise UsageError(
            f"{refusal} {len(misfits)} tensors are missing, extra or of another shape, such as {misfits[0]}. "
            "That variant of the network cannot be converted."
        )
    encoder.load_state_dict({name: state[name].reshape(own[name].shape) for name in own}, strict=False)
