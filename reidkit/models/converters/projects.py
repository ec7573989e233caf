"""How each project names its tensors, and how its test script embeds an image."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD
from reidkit.data.decoding import Interpolation
from reidkit.errors import UsageError
from reidkit.models.heads import PoolingName


@dataclass(frozen=True)
class Settings:
    """What a checkpoint does not record. Each is an option of `reidkit convert`, and None is not known."""

    size: tuple[int, int] | None = None
    last_stride: int | None = None
    pooling: PoolingName | None = None
    mirror: bool | None = None


@dataclass(frozen=True)
class Project:
    name: str
    names: Mapping[str, str]
    """From a pattern for the start of a tensor's name to its replacement. The first that matches applies."""
    unused: str
    """A pattern for the tensors that play no part in a test image's feature."""
    interpolation: Interpolation
    settings: Settings
    """Those on which the project's code and all of its configs agree."""
    backbone: str | None = None
    """The registered backbone, where that is not torchvision's ResNet."""
    hint: str = ""
    """Where to find the other settings."""
    caveat: str = ""

    def having(self, **settings: object) -> "Project":
        return replace(self, settings=replace(self.settings, **settings))  # type: ignore[arg-type]


TORCHREID = Project(
    "torchreid",
    {r"(conv1|bn1)\.": r"backbone.stem.\1.", "layer": "backbone.layer", r"fc\.": "backbone.projection."},
    r"classifier\.",
    "bilinear",
    Settings((256, 128), 2, "average", False),
    caveat="By default torchreid ranks by the distance between features that are not normalised. "
    "reidkit ranks by cosine, so its scores are those of torchreid's normalize_feature=True.",
)
FASTREID = Project(
    "FastReID",
    {
        r"backbone\.(conv1|bn1)\.": r"backbone.stem.\1.",
        r"backbone\.NL_": "NL_",
        r"heads\.bottleneck\.0\.": "neck.",
        r"heads\.pool_layer\.p$": "pooling.power",
    },
    r"heads\.(weight$|classifier\.)|pixel_(mean|std)$",
    "bicubic",
    Settings(last_stride=1, mirror=False),
    backbone="fastreid_resnet",
    hint="See INPUT.SIZE_TEST and MODEL.HEADS.POOL_LAYER in its config. The usual ones are --size 256 128 with "
    "--pooling average for bagtricks, --size 256 128 with --pooling gem for AGW, and --size 384 128 for SBS.",
)
TWO_STREAM = Project(
    "AGW, CAJ, ADCA, PGM or BMIL",
    {
        r"visible_module\.visible\.": "backbone.stem.",
        r"thermal_module\.thermal\.": "backbone.infrared_stem.",
        r"base_resnet\.base\.": "backbone.",
        r"bottleneck\.": "neck.",
    },
    # The file holds three whole ResNets: two lend only their stems, and the third only its stages.
    r"classifier\.|\w+_module\.\w+\.(layer|fc)|base_resnet\.base\.(conv1|bn1|fc)\.",
    "lanczos",
    Settings((288, 144), 1),
    hint="AGW's test.py is --no-mirror. CAJ's testa.py, ADCA, PGM and BMIL are --mirror. "
    "All are --pooling gem, except that AGW's and CAJ's `--method base` is --pooling average.",
)
OTLA = Project(
    "OTLA",
    {
        r"layer0\.0\.": "backbone.stem.conv1.",
        r"layer0\.1\.": "backbone.stem.bn1.",
        "layer": "backbone.layer",
        r"bottleneck\.": "neck.",
    },
    r"(classifier|disnet|bottleneck_\d)\.",
    "lanczos",
    Settings((288, 144), 1, "average", False),
)


def recognise(entry: str | None, tensors: Mapping[str, Tensor]) -> Project | None:
    """The project that saves these tensors under this entry, with the settings that they reveal."""
    if "visible_module.visible.conv1.weight" in tensors:
        non_local = any(name.startswith("NL_") for name in tensors)
        if entry == "state_dict":
            return replace(TWO_STREAM, name="ADCA, PGM or BMIL").having(pooling="gem", mirror=True)
        if entry == "net":
            return replace(TWO_STREAM, name="AGW or CAJ").having(pooling="gem" if non_local else "average")
        return TWO_STREAM.having(pooling="gem" if non_local else None)
    if "layer0.0.weight" in tensors:
        return OTLA
    if "backbone.conv1.weight" in tensors:
        for name, usual in (("pixel_mean", IMAGENET_MEAN), ("pixel_std", IMAGENET_STD)):
            if name in tensors and not tensors[name].float().flatten().allclose(255 * torch.tensor(usual), atol=0.01):
                raise UsageError(f"The checkpoint's {name} is not ImageNet's, by which reidkit normalises images.")
        return FASTREID.having(pooling="learned_gem" if "heads.pool_layer.p" in tensors else None)
    if "conv1.weight" in tensors and "classifier.weight" in tensors:
        fc512 = replace(TORCHREID, backbone="torchreid_fc512").having(last_stride=1)
        return fc512 if "fc.0.weight" in tensors else TORCHREID
    return None
