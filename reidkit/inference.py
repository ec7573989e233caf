"""A trained model: its file, and images to unit vectors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD, TEST_VIEW, View, pipeline
from reidkit.data import ImageSet, Modality, Preprocessing
from reidkit.data.decoding import decode_batches
from reidkit.data.images import to_unit_range
from reidkit.data.records import check_modality
from reidkit.errors import UsageError
from reidkit.files import file_digest, read_tensors, write_tensors
from reidkit.models import Architecture, Encoder
from reidkit.progress import progress
from reidkit.registry import Registry
from reidkit.runtime import Runtime

MODEL_FILE = "model.safetensors"


def embed(encoder: Encoder, images: ImageSet, *, mirror: bool = False, view: View = TEST_VIEW) -> Tensor:
    """Unit rows for a whole set, in evaluation mode and by default with no augmentation."""
    batches = images.batches(torch.arange(len(images)), _batch_size(images.device))
    return embed_batches(encoder, batches, images.modality, len(images), mirror=mirror, view=view)


@torch.no_grad()
def embed_batches(
    encoder: Encoder,
    batches: Iterable[Tensor],
    modality: Modality,
    count: int,
    *,
    mirror: bool = False,
    view: View = TEST_VIEW,
) -> Tensor:
    """The same for batches of images from 0 to 1. With `mirror`, an image and its reflection are averaged."""
    device, was_training = next(encoder.parameters()).device, encoder.training
    prepare, features, done = pipeline(view, device), torch.empty(count, encoder.width, device=device), 0
    encoder.eval()
    with progress("embedding", count) as advance:
        for batch in batches:
            images = prepare(batch)
            sides = (images, images.flip(3)) if mirror else (images,)
            embeddings = torch.stack([F.normalize(encoder(**{modality: side}).embedding, dim=1) for side in sides])
            features[done : done + len(batch)] = F.normalize(embeddings.sum(dim=0), dim=1)
            done += len(batch)
            advance(len(batch))
    encoder.train(was_training)
    return features


@dataclass(frozen=True)
class Model:
    encoder: Encoder
    backbone: Mapping[str, Any]
    """Its registered `name` and its `options`."""
    preprocessing: Preprocessing
    mirror: bool
    digest: str = ""
    """Of the file that it was opened from."""

    def embed(self, paths: Sequence[str | Path | Image], *, modality: Modality) -> Tensor:
        """One unit row for each image file or Pillow image, on the CPU."""
        check_modality(modality)
        given = [paths] if isinstance(paths, str | Path | Image) else paths
        files = [each if isinstance(each, Image) else Path(each) for each in given]
        device = next(self.encoder.parameters()).device
        decoded = decode_batches(files, self.preprocessing, _batch_size(device))
        batches = (to_unit_range(torch.from_numpy(pixels).to(device)) for pixels in decoded)
        return embed_batches(self.encoder, batches, modality, len(files), mirror=self.mirror).cpu()

    def save(self, path: Path) -> None:
        description = {
            "backbone": self.backbone,
            "architecture": asdict(self.encoder.architecture),
            **asdict(self.preprocessing),
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
            "mirror": self.mirror,
        }
        write_tensors(path, self.encoder.target_state(), description)

    @classmethod
    def open(cls, path: Path, runtime: Runtime, registry: Registry | None = None) -> "Model":
        tensors, description = read_tensors(path := model_file(path))
        if "architecture" not in description:
            raise UsageError(f"{path} is not a reidkit model. Name a run folder, or its {MODEL_FILE}.")
        backbone = description["backbone"]
        factory = (registry or Registry.discover()).get("backbone", backbone["name"]).factory
        with torch.random.fork_rng([]):
            architecture = Architecture(**description["architecture"])
            encoder = Encoder(factory(**backbone["options"]), architecture, bf16=runtime.bf16)
        try:
            encoder.load_state_dict(tensors)
        except RuntimeError as error:
            raise UsageError(f"{path} does not fit the installed backbone '{backbone['name']}': {error}") from None
        preprocessing = Preprocessing(tuple(description["size"]), description["interpolation"])
        return cls(encoder.to(runtime.device).eval(), backbone, preprocessing, description["mirror"], file_digest(path))


def model_file(run: Path) -> Path:
    """The model of a run folder, or the file itself."""
    if not run.exists():
        raise UsageError(f"{run}: no such file or run folder.")
    if run.is_dir() and not (run / MODEL_FILE).exists():
        raise UsageError(f"{run} has no {MODEL_FILE}. If its training was cut short, finish it with --resume.")
    return run / MODEL_FILE if run.is_dir() else run


def _batch_size(device: torch.device) -> int:
    # A GPU needs large batches to stay busy, and a CPU small ones to stay in its cache.
    return 256 if device.type == "cuda" else 32
