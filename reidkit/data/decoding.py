"""Image files to uint8 pixels, once."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from filelock import FileLock
from PIL import Image

from reidkit.data.formats import read_image
from reidkit.files import cache_folder, remove_partial, replacing
from reidkit.progress import progress

Interpolation = Literal["bilinear", "bicubic", "lanczos"]

DECODER = 2
"""Raise it when a file comes to decode to other pixels, so that no cache serves the old ones."""
CACHE_FROM_BYTES = 2**28
"""Smaller sets decode in seconds, and are not worth a copy on disk."""


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    """Height and width."""
    interpolation: Interpolation = "bicubic"


def decode(source: Path | Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """One image as (height, width, 3) bytes."""
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(read_image(source).resize(preprocessing.size[::-1], resampling))


def decode_batches(
    paths: Sequence[Path | Image.Image], preprocessing: Preprocessing, size: int = 256
) -> Iterator[np.ndarray]:
    """The next batch is decoded while the caller works on this one."""

    def decode_part(part: Sequence[Path | Image.Image]) -> list[np.ndarray]:
        return [decode(path, preprocessing) for path in part]

    # Pillow releases the GIL while it decodes and resizes.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, progress("decoding", len(paths)) as advance:
        batches = (paths[start : start + size] for start in range(0, len(paths), size))
        started = (pool.map(decode_part, [each[at : at + 8] for at in range(0, len(each), 8)]) for each in batches)
        for parts, _ in pairwise(chain(started, [iter(())])):
            batch = np.stack([pixels for part in parts for pixels in part])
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
            remove_partial(cached.parent, cached.name)
            with replacing(cached) as scratch, scratch.open("wb") as file:
                for batch in decode_batches(paths, preprocessing):
                    file.write(batch.data)
    # A writable map, even a private one, is refused when it is larger than the memory.
    return np.memmap(cached, dtype=np.uint8, mode="r", shape=shape)


def _cache_key(paths: Sequence[Path], preprocessing: Preprocessing) -> str:
    digest = hashlib.sha256(repr((DECODER, preprocessing)).encode())
    for path in paths:
        status = path.stat()
        digest.update(repr((str(path.absolute()), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:32]
