"""A model as one ONNX file, from raw pixels to unit vectors."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD
from reidkit.data import MODALITIES
from reidkit.errors import UsageError
from reidkit.inference import Model
from reidkit.registry import Registry
from reidkit.utils import formats
from reidkit.utils.device import Runtime
from reidkit.utils.files import replacing, require_suffix

TOLERANCE = 5e-3
"""On the distance between a unit vector from onnxruntime and torch's. Pillow resizes in fixed point."""


def export_onnx(run: str | Path, output: str | Path, *, registry: Registry | None = None) -> float:
    """Write the file only if onnxruntime agrees with torch, and return the largest distance between the two."""
    require_suffix(output := Path(output), ".onnx")
    model = Model.open(Path(run), Runtime.select("cpu", "fp32"), registry)
    graph = _convert(model)
    distance = _disagreement(model, graph)
    if not distance <= TOLERANCE:
        raise UsageError(f"onnxruntime's vectors are {distance:.2g} from torch's, so {output} was not written.")
    with replacing(output) as scratch:
        scratch.write_bytes(graph)
    return distance


class Deployed(nn.Module):
    """Maps uint8 images (N, H, W, 3) and a boolean (N,) mask of the infrared ones to unit vectors (N, width)."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.encoder, self.preprocessing, self.mirror = model.encoder, model.preprocessing, model.mirror
        self.mean, self.std = nn.Buffer(255 * torch.tensor(IMAGENET_MEAN)), nn.Buffer(255 * torch.tensor(IMAGENET_STD))

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        pixels = resize(images.float(), self.preprocessing.size, KERNELS[self.preprocessing.interpolation])
        inputs = ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)
        vectors = self.encode(inputs, infrared)
        return F.normalize(vectors + self.encode(inputs.flip(3), infrared), dim=1) if self.mirror else vectors

    def encode(self, inputs: Tensor, infrared: Tensor) -> Tensor:
        return F.normalize(self.encoder.mixed(inputs, infrared).embedding, dim=1)


def _cubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4) * (x < 2))


def _lanczos(x: Tensor) -> Tensor:
    angle = torch.pi * x.clamp(min=1e-6)
    return 3 * angle.sin() * (angle / 3).sin() / angle**2 * (x < 3)


KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clamp(min=0),
    "bicubic": _cubic,
    "lanczos": _lanczos,
}


def resize(pixels: Tensor, size: tuple[int, int], kernel: Callable[[Tensor], Tensor]) -> Tensor:
    """Pillow's resampling of (N, H, W, 3) pixels, as two matrix products. ONNX's own Resize has no Lanczos."""
    for axis in (2, 1):
        length = size[axis - 1]
        sources = torch.arange(pixels.shape[axis]) + 0.5
        scale = (sources[-1] + 0.5) / length
        weights = kernel((sources[:, None] - (torch.arange(length) + 0.5) * scale).abs() / scale.clamp(min=1))
        resized = pixels.transpose(axis, 3) @ (weights / weights.sum(dim=0))
        pixels = (resized + 0.5).floor().clamp(0, 255).transpose(axis, 3)
    return pixels


def _convert(model: Model) -> bytes:
    example = torch.zeros(2, 40, 24, 3, dtype=torch.uint8), torch.tensor([False, True])
    shapes = {0: "batch", 1: "height", 2: "width"}, {0: "batch"}
    try:
        with _quiet():
            names = {"input_names": ["images", "infrared"], "output_names": ["embeddings"]}
            program = torch.onnx.export(
                Deployed(model).eval(),
                example,
                dynamic_shapes=shapes,
                dynamo=True,
                opset_version=18,
                verbose=False,
                **names,  # type: ignore[arg-type]
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UsageError(f"The backbone '{model.backbone['name']}' cannot be exported to ONNX: {cause}") from None
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        # These hold stack traces, with the paths of the machine that exported.
        del node.metadata_props[:]
    description = formats.ONNX.stamp({"model": model.digest, "size": model.preprocessing.size})
    onnx.helper.set_model_props(proto, {"reidkit": json.dumps(description)})
    return proto.SerializeToString()


def _disagreement(model: Model, graph: bytes) -> float:
    """Over batches of other sizes and shapes than the traced one, with the modalities mixed.

    One side is resized at a time, since the order of Pillow's two rounded passes depends on its version.
    """
    session, rng = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]), np.random.default_rng(0)
    (height, width), distances = model.preprocessing.size, []
    for count, shape in ((1, (width, height)), (3, (width * 2 + 1, height)), (4, (width, height // 2))):
        patches = rng.integers(256, size=(count, 12, 6, 3), dtype=np.uint8)
        images, infrared = [Image.fromarray(each).resize(shape) for each in patches], np.arange(count) % 2 == 1
        actual = session.run(None, {"images": np.array(images), "infrared": infrared})[0]
        visible_rows, infrared_rows = (model.embed(images, modality=each).numpy() for each in MODALITIES)
        distances.append(np.linalg.norm(actual - np.where(infrared[:, None], infrared_rows, visible_rows), axis=1))
    return float(np.concatenate(distances).max())


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, which no user can act on."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)
