"""Images and modalities in whatever form a caller has them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from reidkit.data.contrast import stretch
from reidkit.data.formats import read_image
from reidkit.data.records import MODALITY_WORDS, Modality
from reidkit.data.spectrum import AUTO, look_of, modality_of
from reidkit.errors import UsageError, suggest

Source = Path | Image.Image
OneImage = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Images = OneImage | Iterable[OneImage]
Boxes = np.ndarray | Tensor | Sequence[Sequence[float]]
Channels = Literal["rgb", "bgr"]

FORMS = "paths, Pillow images, uint8 arrays (height, width, channels) or tensors (batch, channels, height, width)"


class Inputs(NamedTuple):
    images: list[Source]
    modalities: list[Modality]


def as_inputs(
    images: Images, modality: str | Iterable[str], *, channels: Channels = "rgb", boxes: Boxes | None = None
) -> Inputs:
    """Return a path or a Pillow image for each of the images, and the modality of each.

    An array is (H, W), (H, W, C) or (N, H, W, C), and a tensor is (C, H, W) or (N, C, H, W). Their values are bytes,
    16-bit integers, or floats from 0 to 1, and `channels` is their order. With `boxes` (N, 4), which are left, top,
    right and bottom in pixels, `images` is one frame and its crops are returned. `modality` is one word for all or
    one for each: a modality's name, such as visible, rgb, infrared, ir or thermal, or auto.
    """
    if channels not in ("rgb", "bgr"):
        raise UsageError(f"channels must be 'rgb' or 'bgr', not {channels!r:.40}.")
    single = isinstance(images, str | bytes | os.PathLike | np.ndarray | Tensor) or not isinstance(images, Iterable)
    given: Any = [images] if single else images
    sources = [source for each in given for source in _sources(each, channels)]
    if boxes is None:
        words = enumerate(zip(_words(modality, len(sources)), sources, strict=True))
        return Inputs(sources, [word or _judged(source, f"Image {number}") for number, (word, source) in words])
    if len(sources) != 1:
        raise UsageError(f"Boxes belong to one frame, but there are {len(sources)} images.")
    frame = read_image(sources[0])
    crops: list[Source] = [frame.crop(box) for box in _boxes(boxes, frame.size)]
    named = _words(modality, len(crops))
    # A whole frame shows its colours far more surely than a person in grey does.
    judged = _judged(frame, "The frame") if None in named else "visible"
    return Inputs(crops, [word or judged for word in named])


def named_modality(word: str) -> Modality | None:
    """Return the modality that a word names, or None for auto."""
    if (name := str(word).lower()) != AUTO and name not in MODALITY_WORDS:
        raise UsageError(f"Unknown modality '{word!s:.40}'. {suggest(name, [*MODALITY_WORDS, AUTO])}")
    return MODALITY_WORDS.get(name)


def pixel_box(box: Iterable[float], size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Round left, top, right and bottom to whole pixels inside a frame of this width and height."""
    (left, top, right, bottom), (width, height) = box, size
    return _edge(left, width), _edge(top, height), _edge(right, width), _edge(bottom, height)


def _edge(place: float, side: int) -> int:
    return 0 if place < 0 else side if place > side else int(place + 0.5)


def _words(modality: str | Iterable[str], count: int) -> list[Modality | None]:
    if isinstance(modality, str) or not isinstance(modality, Iterable):
        return [named_modality(modality)] * count
    if len(words := list(map(named_modality, modality))) != count:
        raise UsageError(f"There are {count} images and {len(words)} modalities. Give one for all, or one for each.")
    return words


def _judged(source: Source, what: str) -> Modality:
    return modality_of(look_of(read_image(source)), str(source) if isinstance(source, Path) else what)


def _boxes(boxes: Boxes, size: tuple[int, int]) -> Iterator[tuple[int, int, int, int]]:
    try:
        rows = np.array(boxes.tolist() if isinstance(boxes, Tensor) else boxes, dtype=float, ndmin=2)
    except (TypeError, ValueError):
        rows = np.full(1, np.nan)
    if rows.size and (rows.shape[1:] != (4,) or not np.isfinite(rows).all()):
        raise UsageError("Each box must be four finite numbers: left, top, right and bottom, in pixels.")
    for number, row in enumerate(rows.reshape(-1, 4).tolist()):
        left, top, right, bottom = box = pixel_box(row, size)
        if right - left < 2 or bottom - top < 2:
            raise UsageError(
                f"Box {number}, {row}, holds next to nothing of the {size[0]} x {size[1]} frame. A box is left, top, "
                "right and bottom, in pixels."
            )
        yield box


def _sources(given: object, channels: Channels) -> list[Source]:
    if isinstance(given, str | os.PathLike):
        return [Path(given)]
    if isinstance(given, Image.Image):
        return [given]
    if isinstance(given, Tensor):
        values = (given.detach().float() if given.is_floating_point() else given).cpu().numpy()
        values = np.moveaxis(values, -3, -1) if values.ndim > 2 else values
    elif isinstance(given, np.ndarray):
        if given.ndim == 1 and given.dtype.kind in "UO":  # Such as a table's column of paths.
            return [source for each in given.tolist() for source in _sources(each, channels)]
        values = given
    else:
        raise UsageError(f"Images must be {FORMS}, not {type(given).__name__}.")
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim not in (3, 4) or values.shape[-1] not in (1, 3, 4) or 0 in values.shape[-3:]:
        kind = "a tensor" if isinstance(given, Tensor) else "an array"
        raise UsageError(f"Images must be {FORMS}, with 1, 3 or 4 channels, not {kind} of shape {tuple(given.shape)}.")
    return [_picture(each, channels) for each in (values if values.ndim == 4 else [values])]


def _picture(values: np.ndarray, channels: Channels) -> Image.Image:
    height, width, depth = values.shape
    if values.dtype.kind == "f" and values.min() > -1e-3 and values.max() < 1 + 1e-3:
        values = (values.astype(np.float32) * 255).round().astype(np.uint8)
    elif values.dtype.name in ("uint16", "int16") and depth < 4:
        values = stretch(values)
    elif values.dtype != np.uint8:
        raise UsageError(
            f"An image's values must be uint8, 16-bit integers with no alpha, or floats from 0 to 1, not "
            f"{values.dtype} from {values.min()} to {values.max()}. Pass the pixels before any normalisation."
        )
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[depth]
    order = mode.replace("RGB", channels.upper())
    # A copy, since a camera's reader fills the same buffer with its next frame.
    return Image.frombytes(mode, (width, height), values.tobytes(), "raw", order)
