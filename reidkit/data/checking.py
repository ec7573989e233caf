"""Looking at every image of a set before any training."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from reidkit.data.formats import read_image
from reidkit.data.records import Dataset
from reidkit.errors import UsageError
from reidkit.utils.progress import progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    counts: dict[str, int]
    expected: dict[str, int]
    """A benchmark's published counts."""
    unreadable: list[str]
    """Why each could not be read."""
    blank: list[str]
    """Images of a single colour."""
    duplicates: list[list[str]]
    """Groups of files with the same pixels."""
    leaks: list[list[str]]
    """The duplicates that are in both training and test."""


def check_dataset(dataset: Dataset) -> Findings:
    training = {record.path for record in dataset.train}
    paths = list(dict.fromkeys(record.path for record in (*dataset.train, *dataset.test)))
    unreadable, blank, alike = [], [], defaultdict(list)
    for path, found in zip(paths, _inspect_all([dataset.root / path for path in paths]), strict=True):
        if isinstance(found, UsageError):
            unreadable.append(str(found))
            continue
        alike[found[0]].append(path)
        blank += [path] if found[1] else []
    duplicates = [group for group in alike.values() if len(group) > 1]
    leaks = [group for group in duplicates if 0 < len(training.intersection(group)) < len(group)]
    return Findings(dataset.counts(), dict(dataset.expected), unreadable, blank, duplicates, leaks)


def readable(paths: Sequence[Path]) -> list[Path]:
    """The files that decode. The others are counted in a warning."""
    found = dict(zip(paths, _inspect_all(paths), strict=True))
    errors = [each for each in found.values() if isinstance(each, UsageError)]
    if errors and len(errors) == len(found):
        raise UsageError(f"None of the {len(found)} images can be read. {errors[0]}")
    if errors:
        logger.warning("Skipping %d unreadable images. The first: %s", len(errors), errors[0])
    return [path for path in paths if not isinstance(found[path], UsageError)]


def _inspect_all(paths: Sequence[Path]) -> Iterator[tuple[bytes, bool] | UsageError]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, progress("checking", len(paths)) as advance:
        for start in range(0, len(paths), 256):
            batch = list(pool.map(_inspect, paths[start : start + 256]))
            advance(len(batch))
            yield from batch


def _inspect(path: Path) -> tuple[bytes, bool] | UsageError:
    """A digest of the pixels and whether they are all alike, or why there are none."""
    try:
        image = read_image(path)
    except UsageError as error:
        return error
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()[:16], bool(image.getcolors(1))
