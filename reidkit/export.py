"""A model as one ONNX file, from raw pixels to unit vectors."""

import json
import logging
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD
from reidkit.data import MODALITIES, Modality
from reidkit.data.decoding import decode
from reidkit.errors import UsageError
from reidkit.inference import Model
from reidkit.registry import Registry
from reidkit.utils import formats
from reidkit.utils.device import Runtime
from reidkit.utils.extras import import_extra
from reidkit.utils.files import replacing, require_suffix

EXTRA = "reidkit's extra onnx or, if you have onnxruntime-gpu, only onnx and onnxscript"
onnx, onnxruntime, onnxscript = (import_extra(name, EXTRA) for name in ("onnx", "onnxruntime", "onnxscript"))

TOLERANCE = 5e-3
"""On the distance between a unit vector from onnxruntime and torch's. Pillow resizes in fixed point."""
LEAST_AGREEMENT = 0.85
"""On a set of real people, an error that brought `agreement` down to this cost about one point of mAP."""
CALIBRATED, COMPARED, FEWEST, BATCH = 128, 1000, 40, 16
"""Numbers of images: the most that set the int8 ranges, the most that check them, and the fewest for both together."""


def export_onnx(run: str | Path, output: str | Path, *, registry: Registry | None = None) -> float:
    """Write the file only if onnxruntime agrees with torch, and return the largest distance between the two."""
    require_suffix(output := Path(output), ".onnx")
    model = Model.open(Path(run), Runtime.select("cpu", "fp32"), registry)
    graph = _convert(model, "float32")
    distance = _disagreement(model, graph)
    if not distance <= TOLERANCE:
        raise UsageError(f"onnxruntime's vectors are {distance:.2g} from torch's, so {output} was not written.")
    with replacing(output) as scratch:
        scratch.write_bytes(graph)
    return distance


def export_quantised(
    run: str | Path, output: str | Path, images: Sequence[tuple[Path, Modality]], *, registry: Registry | None = None
) -> float:
    """Write the model with its convolutions in int8, and return its `agreement` with torch's float32 retrieval.

    Some of the images set the ranges, and others check the result. The file is written only if it passes.
    """
    require_suffix(output := Path(output), ".onnx")
    if len(images) < FEWEST:
        raise UsageError(f"Calibrating and checking int8 takes at least {FEWEST} images, and there are {len(images)}.")
    model = Model.open(Path(run), Runtime.select("cpu", "fp32"), registry)
    _require_convolutions(model)
    drawn = random.Random(0).sample(images, min(len(images), CALIBRATED + COMPARED))
    pixels = np.stack([decode(path, model.preprocessing) for path, _ in drawn])
    infrared, cut = np.array([modality == "infrared" for _, modality in drawn]), min(CALIBRATED, len(drawn) // 4)
    graph = _quantise(_convert(model, "int8"), _feeds(pixels[:cut], infrared[:cut]))
    pixels, infrared, session = pixels[cut:], infrared[cut:], _session(graph)
    vectors = np.concatenate([session.run(None, feed)[0] for feed in _feeds(pixels, infrared)])
    found = agreement(_embed(model, pixels, infrared), vectors, infrared)
    if not found >= LEAST_AGREEMENT:
        raise UsageError(
            f"In int8, retrieval agrees with the original's to {found:.3f}, and {LEAST_AGREEMENT} is needed, "
            f"so {output} was not written. Export without --int8."
        )
    with replacing(output) as scratch:
        scratch.write_bytes(graph)
    return found


def agreement(original: np.ndarray, other: np.ndarray, infrared: np.ndarray) -> float:
    """Return the mean reciprocal rank, by the `other` (N, width) vectors, of each image's `original` best match.

    The search crosses the modalities if the (N,) mask holds both. A tie or a NaN counts against the match.
    """
    usable = infrared[:, None] != infrared if np.ptp(infrared.astype(int)) else ~np.eye(len(infrared), dtype=bool)
    best, cosines = np.where(usable, original @ original.T, -np.inf).argmax(axis=1), other @ other.T
    ranks = (usable & ~(cosines < np.take_along_axis(cosines, best[:, None], axis=1))).sum(axis=1)
    return float((1 / ranks).mean())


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


def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    """onnxscript fuses Max and Min into a graph that is invalid if one tensor is clamped twice, as in SWIFT's head."""
    op = onnxscript.opset18
    if low is not None:
        x = op.Clip(x, low) if len(low.shape) == 0 else op.Max(x, low)
    return x if high is None else op.Min(x, high)


def _convert(model: Model, precision: str) -> bytes:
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
                custom_translation_table={torch.ops.aten.clamp.Tensor: _clip},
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
    description = formats.ONNX.stamp({"model": model.digest, "size": model.preprocessing.size, "precision": precision})
    onnx.helper.set_model_props(proto, {"reidkit": json.dumps(description)})
    return proto.SerializeToString()


def _require_convolutions(model: Model) -> None:
    backbone = model.encoder.backbone
    inside = sum(layer.weight.numel() for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    if 2 * inside < sum(each.numel() for each in backbone.parameters()):
        raise UsageError("--int8 quantises convolutions, and this backbone is mostly other layers. Export without it.")


def _quantise(graph: bytes, feeds: Iterator[dict[str, np.ndarray]]) -> bytes:
    """The convolutions and the steps between them become int8. The resizing and the head stay float32."""
    from onnxruntime import quantization

    proto, nodes, tensors = onnx.load_from_string(graph), [], set[str]()
    for node in proto.graph.node:
        if node.op_type == "Conv" or (node.op_type in ("Relu", "MaxPool", "Add") and tensors.issuperset(node.input)):
            nodes.append(node)
            tensors.update(node.output)
    with tempfile.TemporaryDirectory() as scratch, _quiet():
        quantization.quantize_static(
            proto,
            path := Path(scratch, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits, which saturate unless the weights keep to 7.
            reduce_range=True,
        )
        return path.read_bytes()


def _feeds(pixels: np.ndarray, infrared: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    for start in range(0, len(pixels), BATCH):
        yield {"images": pixels[start : start + BATCH], "infrared": infrared[start : start + BATCH]}


def _session(graph: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _embed(model: Model, pixels: np.ndarray, infrared: np.ndarray) -> np.ndarray:
    vectors = np.empty((len(pixels), model.encoder.width), np.float32)
    for modality, rows in zip(MODALITIES, (~infrared, infrared), strict=True):
        vectors[rows] = model.embed([Image.fromarray(each) for each in pixels[rows]], modality=modality).numpy()
    return vectors


def _disagreement(model: Model, graph: bytes) -> float:
    """Over batches of other sizes and shapes than the traced one, with the modalities mixed.

    One side is resized at a time, since the order of Pillow's two rounded passes depends on its version.
    """
    session, rng = _session(graph), np.random.default_rng(0)
    (height, width), distances = model.preprocessing.size, []
    for count, shape in ((1, (width, height)), (3, (width * 2 + 1, height)), (4, (width, height // 2))):
        patches = rng.integers(256, size=(count, 12, 6, 3), dtype=np.uint8)
        pixels = np.array([Image.fromarray(each).resize(shape) for each in patches])
        infrared = np.arange(count) % 2 == 1
        actual = session.run(None, {"images": pixels, "infrared": infrared})[0]
        distances.append(np.linalg.norm(actual - _embed(model, pixels, infrared), axis=1))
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
