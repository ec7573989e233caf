"""Image files to uint8 pixels, once."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image

from reidkit.data import cache
from reidkit.data.formats import read_image
from reidkit.utils.progress import progress

Interpolation = Literal["bilinear", "bicubic", "lanczos"]

PART = 8
"""The images that a thread decodes at a time."""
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

    if 0 < len(paths) <= min(PART, size):
        yield np.stack(decode_part(paths))
        return
    # Bars that several threads open and close would garble the terminal.
    shown = threading.current_thread() is threading.main_thread()
    bar = progress("decoding", len(paths)) if shown else nullcontext(lambda _: None)
    # Pillow releases the GIL while it decodes and resizes.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, bar as advance:
        batches = (paths[start : start + size] for start in range(0, len(paths), size))
        divided = ([each[at : at + PART] for at in range(0, len(each), PART)] for each in batches)
        started = (pool.map(decode_part, parts) for parts in divided)
        for parts, _ in pairwise(chain(started, [iter(())])):
            batch = np.stack([pixels for part in parts for pixels in part])
            advance(len(batch))
            yield batch


def decode_all(paths: Sequence[str | Path], preprocessing: Preprocessing) -> np.ndarray:
    """All the images in one array. A large one is memory-mapped from a cache file that later runs reuse."""
    files = [Path(path) for path in paths]
    if np.prod((len(files), *preprocessing.size, 3)) >= CACHE_FROM_BYTES:
        size, interpolation = preprocessing.size, preprocessing.interpolation
        return cache.cached(files, size, interpolation, lambda new: decode_batches(new, preprocessing))
    with suppress(OSError):  # A small set needs no cache, so a busy or read-only one must not stop it.
        cache.prune(wait=False)
    return np.concatenate(list(decode_batches(files, preprocessing)))
