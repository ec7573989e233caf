"""A trained model: its file, and images to unit vectors."""

import inspect
import logging
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic
import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.data import MODALITIES, ImageSet, Modality, Preprocessing
from reidkit.data.decoding import Interpolation, decode_batches
from reidkit.data.images import to_unit_range
from reidkit.data.inputs import Boxes, Channels, Images, as_inputs
from reidkit.errors import UsageError
from reidkit.models import Architecture, Backbone, Encoder
from reidkit.models.folding import folded, in_float32
from reidkit.models.resnet import RESNETS
from reidkit.models.weights import Uninitialised
from reidkit.options import Size
from reidkit.registry import Registry
from reidkit.utils.allocator import reusing_memory
from reidkit.utils.device import Runtime
from reidkit.utils.distributed import current_world
from reidkit.utils.files import file_digest, read_tensors, write_tensors
from reidkit.utils.imagenet import IMAGENET_MEAN, IMAGENET_STD
from reidkit.utils.progress import progress

if TYPE_CHECKING:
    from reidkit.augmentation import View

logger = logging.getLogger(__name__)

MODEL_FILE = "model.safetensors"
PROOF_IMAGES = 8
TOLERANCE = 0.02
"""How far a folded network's unit vector may lie from float32's. Their cosine is then 0.9998."""
OUT_OF_MEMORY = re.compile("out of memory|ALLOC(ATION)?_FAILED|DefaultCPUAllocator")
"""CUDA, cuDNN, cuBLAS and the CPU's allocator report it as a plain RuntimeError."""
_WARNED = threading.Event()
"""Each epoch folds and checks its own weights, and one line about a failure is enough."""
_FORWARD = threading.Lock()
"""An encoder keeps state during a forward pass, so threads take turns, a batch at a time."""


@torch.no_grad()
def embed(encoder: Encoder, images: ImageSet, *, mirror: bool = False, view: "View | None" = None) -> Tensor:
    """Return unit vectors (N, width) for a whole set, on its device, from the encoder in evaluation mode.

    With `mirror`, each is the mean of an image's and its reflection's. The default view applies no augmentation.
    """
    from reidkit.augmentation import TEST_VIEW, pipeline  # A trained model needs no kornia, which is slow to import.

    view = TEST_VIEW if view is None else view
    size, world, prepare = _batch_size(images.device), current_world(), pipeline(view, images.device)
    own, features = world.share(len(images)), torch.empty(len(images), encoder.width, device=images.device)
    # Every process makes every draw of a random view, so that their generators stay in step.
    rows = own if view is TEST_VIEW else range(len(images))
    batches = zip(rows[::size], images.batches(torch.arange(rows.start, rows.stop), size), strict=False)
    with Embedder(encoder, mirror).ready(len(own)) as embedder, progress("embedding", len(rows)) as advance:
        for start, batch in batches:
            inputs, first, stop = prepare(batch), max(start, own.start), min(start + len(batch), own.stop)
            if first < stop:
                features[first:stop] = embedder(inputs[first - start : stop - start], images.modality)
            advance(len(batch))
    world.complete_(features, own)
    return features


def folding_fault(encoder: Encoder, size: tuple[int, int] = (288, 144)) -> str | None:
    """Return why the folded network cannot stand in for this encoder on its device, or None if it can.

    The two are compared on random images of this height and width. Running out of memory raises, as it would in a run.
    """
    images = torch.randn(PROOF_IMAGES, 3, *size, generator=torch.Generator().manual_seed(0))
    with Embedder(encoder, mirror=False, prove=True, quiet=True).ready(len(images)) as embedder:
        for modality in MODALITIES:
            embedder(images.to(next(encoder.parameters()).device), modality)
    return embedder.fault


class Embedder:
    """The encoder's weights as they are now, in their fastest form that can be trusted.

    With `prove`, which is the default on a GPU, each modality's first batch is compared with the encoder's own result.
    After a mismatch, an overflow or an error the encoder itself takes over, and `fault` says why.
    """

    def __init__(self, encoder: Encoder, mirror: bool, *, prove: bool | None = None, quiet: bool = False) -> None:
        self.encoder, self.fast, self.mirror, self.quiet = encoder, folded(encoder), mirror, quiet
        self.unproven = set(MODALITIES if (_doubted(encoder) if prove is None else prove) else ())
        self.fault: str | None = None

    @contextmanager
    def ready(self, count: int) -> Iterator["Embedder"]:
        """Enter evaluation mode, and prepare the allocator for embedding `count` images."""
        was_training, device = self.encoder.training, next(self.encoder.parameters()).device
        # Setting the mode visits every layer, which one small image would feel.
        if was_training or self.fast.training:
            self.encoder.eval()
            self.fast.eval()
        try:
            with reusing_memory(device, worthwhile=count > 2 * _batch_size(device)):
                yield self
        finally:
            if was_training:
                self.encoder.train()

    @torch.no_grad()
    def __call__(self, inputs: Tensor, modality: Modality) -> Tensor:
        """Unit rows for normalised images. With `mirror`, an image and its reflection are averaged."""
        if self.fast is self.encoder:
            return self._rows(self.encoder, inputs, modality)
        try:
            rows = self._rows(self.fast, inputs, modality)
            if (fault := self._mismatch(rows, inputs, modality)) is None:
                self.unproven.discard(modality)
                return rows
        except Exception as error:  # cuDNN may lack a fused kernel for any one shape.
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or OUT_OF_MEMORY.search(str(error)):
                raise
            fault = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(". ")
        rows = self._rows(self.encoder, inputs, modality)
        # If the encoder itself raises or has diverged, folding is not to blame.
        if rows.isfinite().all():
            self.fast, self.fault = self.encoder, fault
            if not (self.quiet or _WARNED.is_set()):
                _WARNED.set()
                logger.warning("The folded network failed its check (%s), so the slower, unfolded one embeds.", fault)
        return rows

    def _rows(self, network: Encoder, inputs: Tensor, modality: Modality) -> Tensor:
        sides = (inputs, inputs.flip(3)) if self.mirror else (inputs,)
        embeddings = torch.stack([F.normalize(network(**{modality: side}).embedding, dim=1) for side in sides])
        return F.normalize(embeddings.sum(dim=0), dim=1)

    def _mismatch(self, rows: Tensor, inputs: Tensor, modality: Modality) -> str | None:
        # Any batch may overflow float16, as all do in a deep network with random weights.
        if not rows.isfinite().all():
            return "its values overflow"
        if modality not in self.unproven:
            return None
        sample = inputs[:PROOF_IMAGES]
        exact = self._rows(in_float32(self.encoder), sample, modality)

        def distance(others: Tensor) -> float:
            return (others[:PROOF_IMAGES] - exact).norm(dim=1).max().item()

        # Some weights magnify rounding, and then the encoder in its own precision would do no better.
        if (found := distance(rows)) <= TOLERANCE or found <= 2 * distance(self._rows(self.encoder, sample, modality)):
            return None
        return f"its unit vectors are {found:.2g} away from those of float32"


class Description(pydantic.BaseModel):
    """A model file may come from anyone, so what it says is checked as a config is."""

    backbone: dict[str, Any]
    architecture: Architecture
    size: Size
    interpolation: Interpolation
    mirror: bool
    trained_on: list[str] = []


@dataclass(frozen=True)
class Model:
    """A trained encoder with the preprocessing that it expects, as one model.safetensors holds them."""

    encoder: Encoder
    backbone: Mapping[str, Any]
    """The backbone's registered `name` and its `options`."""
    preprocessing: Preprocessing
    mirror: bool
    trained_on: Sequence[str] = ()
    """Digests of its training images' files and pixels, so that it is never scored on those."""
    digest: str = ""
    """The digest of the file that it was opened from."""

    def embed(
        self, paths: Images, *, modality: str | Iterable[str], channels: Channels = "rgb", boxes: Boxes | None = None
    ) -> Tensor:
        """Return unit vectors (N, width) on the CPU, one for each image, or for each of one frame's `boxes`.

        `paths` holds files, Pillow images, arrays or tensors, as `reidkit.data.as_inputs` describes them. Several
        threads may call this at once.
        """
        images, modalities = as_inputs(paths, modality, channels=channels, boxes=boxes)
        device, features = next(self.encoder.parameters()).device, torch.empty(len(images), self.encoder.width)
        size = _batch_size(device)
        with reusing_memory(device, worthwhile=len(images) > 2 * size), torch.no_grad():
            for name in dict.fromkeys(modalities):
                rows = [row for row, each in enumerate(modalities) if each == name]
                batches = decode_batches([images[row] for row in rows], self.preprocessing, size)
                for chosen, pixels in zip(torch.tensor(rows).split(size), batches, strict=True):
                    inputs = _standardised(to_unit_range(torch.from_numpy(pixels).to(device)))
                    with _FORWARD, self._embedder.ready(len(inputs)) as embedder:
                        features[chosen] = embedder(inputs, name).cpu()
        return features

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self.encoder, self.mirror)

    def save(self, path: Path) -> None:
        description = {
            "backbone": self.backbone,
            "architecture": asdict(self.encoder.architecture),
            **asdict(self.preprocessing),
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
            "mirror": self.mirror,
            "trained_on": list(self.trained_on),
        }
        write_tensors(path, self.encoder.target_state(), description)

    @classmethod
    def open(cls, path: Path, runtime: Runtime, registry: Registry | None = None) -> "Model":
        tensors, description = read_tensors(path := model_file(path))
        if "architecture" not in description:
            raise UsageError(f"{path} is not a reidkit model. Name a run folder, or its {MODEL_FILE}.")
        try:
            said = Description.model_validate(description)
            with torch.random.fork_rng([]):
                backbone = _backbone(said.backbone, registry)
                encoder = Encoder(backbone, said.architecture).use(runtime)
            encoder.load_state_dict(tensors)
        except (pydantic.ValidationError, KeyError, TypeError, RuntimeError) as error:
            raise UsageError(f"{path} is damaged, or does not fit the installed backbone: {error}") from None
        encoder.to(runtime.device).eval()
        preprocessing = Preprocessing(said.size, said.interpolation)
        return cls(encoder, said.backbone, preprocessing, said.mirror, said.trained_on, file_digest(path))


def model_file(run: Path) -> Path:
    """The model of a run folder, or the file itself."""
    if not run.exists():
        raise UsageError(f"{run}: no such file or run folder.")
    if run.is_dir() and not (run / MODEL_FILE).exists():
        raise UsageError(f"{run} has no {MODEL_FILE}. If its training was cut short, finish it with --resume.")
    return run / MODEL_FILE if run.is_dir() else run


def _backbone(description: Mapping[str, Any], registry: Registry | None) -> Backbone:
    """Its options were stored in JSON's types, so they are read back into their declared ones."""
    # No plugin can take a ResNet's name, so none is imported for it.
    own = None if registry else RESNETS.get(description["name"])
    factory = own or (registry or Registry.discover()).get("backbone", description["name"]).factory
    parameters, options = inspect.signature(factory, eval_str=True).parameters, {}
    for name, value in {**description["options"]}.items():
        declared = Any if parameters[name].annotation is inspect.Parameter.empty else parameters[name].annotation
        # Inside a tuple, since pydantic takes no config for a dataclass itself.
        adapter = pydantic.TypeAdapter(tuple[declared], config={"arbitrary_types_allowed": True})  # type: ignore[valid-type]
        (options[name],) = adapter.validate_python([value])
    with Uninitialised() if own else nullcontext():
        return factory(**options)


def _doubted(encoder: Encoder) -> bool:
    """A CPU runs the kernels that the tests have run. A GPU's depend on its model, its driver and cuDNN."""
    return next(encoder.parameters()).is_cuda


def _standardised(images: Tensor) -> Tensor:
    """What `TEST_VIEW` computes, without the cost of a call to kornia."""
    mean, deviation = images.new_tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
    return images.sub_(mean).div_(deviation)


def _batch_size(device: torch.device) -> int:
    # A GPU needs large batches to stay busy, and a CPU small ones to stay in its cache.
    return 256 if device.type == "cuda" else 32
