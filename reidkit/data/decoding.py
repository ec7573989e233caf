"""Image files to uint8 pixels, once."""

import threading
from collections.abc import Iterable, Iterator, Sequence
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
Part = list[tuple[np.ndarray, Path | Image.Image]]
"""What a thread decodes at a time: rows to fill, and their images."""

BATCH = 256
PART = 8
"""The fewest images that are worth handing to a thread."""
CACHE_FROM_BYTES = 2**28
"""Smaller sets decode in seconds, and are not worth a copy on disk."""


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    """Height and width."""
    interpolation: Interpolation = "bicubic"


def decode(source: Path | Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """One image as (height, width, 3) bytes."""
    image, size = read_image(source), preprocessing.size[::-1]
    if image.size != size:
        image = image.resize(size, Image.Resampling[preprocessing.interpolation.upper()])
    return np.asarray(image)


def decode_batches(
    paths: Sequence[Path | Image.Image], preprocessing: Preprocessing, size: int = BATCH
) -> Iterator[np.ndarray]:
    """The next batch is decoded while the caller works on this one."""
    starts = range(0, len(paths), size)
    return _filled((_empty(min(size, len(paths) - start), preprocessing) for start in starts), paths, preprocessing)


def decode_all(paths: Sequence[str | Path], preprocessing: Preprocessing) -> np.ndarray:
    """All the images in one array. A large one is memory-mapped from a cache file that later runs reuse."""
    files = [Path(path) for path in paths]
    if np.prod((len(files), *preprocessing.size, 3)) >= CACHE_FROM_BYTES:
        size, interpolation = preprocessing.size, preprocessing.interpolation
        return cache.cached(files, size, interpolation, lambda new: decode_batches(new, preprocessing))
    with suppress(OSError):  # A small set needs no cache, so a busy or read-only one must not stop it.
        cache.prune(wait=False)
    pixels = _empty(len(files), preprocessing)
    for _ in _filled(np.split(pixels, range(BATCH, len(files), BATCH)), files, preprocessing):
        pass
    return pixels


def _empty(count: int, preprocessing: Preprocessing) -> np.ndarray:
    return np.empty((count, *preprocessing.size, 3), np.uint8)


def _filled(
    batches: Iterable[np.ndarray], paths: Sequence[Path | Image.Image], preprocessing: Preprocessing
) -> Iterator[np.ndarray]:
    """Each of the batches, once the next of the images have been decoded into it."""
    remaining, threads = iter(paths), torch.get_num_threads()

    def parts(batch: np.ndarray) -> list[Part]:
        rows, size = list(zip(batch, remaining, strict=False)), max(PART, len(batch) // (4 * threads))
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def fill(part: Part) -> None:
        for row, path in part:
            row[:] = decode(path, preprocessing)

    if len(paths) <= PART:
        for batch in batches:
            fill(list(zip(batch, remaining, strict=False)))
            yield batch
        return
    # Bars that several threads open and close would garble the terminal.
    shown = threading.current_thread() is threading.main_thread()
    bar = progress("decoding", len(paths)) if shown else nullcontext(lambda _: None)
    # Pillow releases the GIL while it decodes and resizes.
    with ThreadPoolExecutor(threads) as pool, bar as advance:
        started = ((batch, pool.map(fill, parts(batch))) for batch in batches)
        for (batch, work), _ in pairwise(chain(started, [(_empty(0, preprocessing), iter(()))])):
            list(work)
            advance(len(batch))
            yield batch
