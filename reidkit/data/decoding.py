"""Image files to uint8 pixels, once."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Literal

import numpy as np
from filelock import FileLock
from PIL import Image, ImageOps

from reidkit.errors import UsageError
from reidkit.files import FORMAT, cache_folder, replacing
from reidkit.progress import progress

Interpolation = Literal["bilinear", "bicubic", "lanczos"]

MAX_PIXELS = 2**26
CACHE_FROM_BYTES = 2**28
"""Smaller sets decode in seconds, and are not worth a copy on disk."""


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    """Height and width."""
    interpolation: Interpolation = "bicubic"


def decode(path: Path, preprocessing: Preprocessing) -> np.ndarray:
    """One image as (height, width, 3) bytes."""
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"{file.width} x {file.height} is over the limit of {MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {path}: {error}") from None
    if image.mode.startswith(("I", "F")):
        image = _stretch(np.asarray(image, dtype=np.float32))
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(image.convert("RGB").resize(preprocessing.size[::-1], resampling))


def decode_batches(paths: Sequence[Path], preprocessing: Preprocessing, size: int = 256) -> Iterator[np.ndarray]:
    # Pillow releases the GIL while it decodes and resizes.
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("decoding", len(paths)) as advance:
        for start in range(0, len(paths), size):
            batch = np.stack(list(pool.map(decode, paths[start : start + size], repeat(preprocessing))))
            advance(len(batch))
            yield batch


def decode_all(paths: Sequence[Path], preprocessing: Preprocessing) -> np.ndarray:
    """All the images in one array. A large one is memory-mapped from a cache file that later runs reuse."""
    shape = (len(paths), *preprocessing.size, 3)
    if np.prod(shape) < CACHE_FROM_BYTES:
        return np.concatenate(list(decode_batches(paths, preprocessing)))
    cached = cache_folder() / "images" / f"{_cache_key(paths, preprocessing)}.u8"
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cached.with_suffix(".lock")):
        if not cached.exists() or cached.stat().st_size != np.prod(shape):
            with replacing(cached) as scratch, scratch.open("wb") as file:
                for batch in decode_batches(paths, preprocessing):
                    file.write(batch.data)
    # Copy-on-write keeps the file safe, and lets torch view it without a warning.
    return np.memmap(cached, dtype=np.uint8, mode="c", shape=shape)


def _cache_key(paths: Sequence[Path], preprocessing: Preprocessing) -> str:
    digest = hashlib.sha256(repr((FORMAT, preprocessing)).encode())
    for path in paths:
        status = path.stat()
        digest.update(repr((str(path.absolute()), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:32]


def _stretch(values: np.ndarray) -> Image.Image:
    """Thermal frames use a narrow part of 16 bits, which a plain conversion would clip to white."""
    low, high = np.percentile(values, [0.5, 99.5])
    scaled = (values - low) / (high - low) if high > low else np.zeros_like(values)
    return Image.fromarray((scaled.clip(0, 1) * 255).round().astype(np.uint8))
