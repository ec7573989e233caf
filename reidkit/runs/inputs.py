"""What a run reads, by content. It tells what has changed since, and whether a model has seen a test image."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from reidkit.config.layers import flatten
from reidkit.data import UNKNOWN, Dataset, Record
from reidkit.data.formats import read_image
from reidkit.data.records import digest_of
from reidkit.errors import UsageError
from reidkit.utils.files import file_digest, read_description

REMEMBERED = 100_000
"""A model remembers at most this many digests, two for each training image. Beyond that they are a random sample."""


class Digests(NamedTuple):
    file: str
    pixels: str
    """The same for a copy in another lossless format, or with other metadata."""


@dataclass(frozen=True)
class Inputs:
    listing: dict[str, str]
    """For each image and named file, its content and whatever the data set says of it."""
    trained_on: list[str]
    """Digests of the training images, those of a source set and of any starting model included."""
    people: list[str]
    """The names of the training identities."""
    code: Mapping[str, str]
    """Digests of the outside plugins that the run uses."""

    @classmethod
    def take(
        cls,
        config: Mapping[str, Any],
        dataset: Dataset,
        source: Dataset | None,
        code: Mapping[str, str],
        tracks: bool = False,
    ) -> "Inputs":
        """Refuses a run whose score would be false. Tracks and their times are listed only for a run that uses them."""
        training, test = digests(dataset, dataset.train), digests(dataset, dataset.test)
        borrowed = digests(source, source.training("visible")) if source else {}
        seen = {"The training set holds": _all(training), "The source set holds": _all(borrowed)}
        listing = {
            prefix + record.path: f"{digest.file} {role} {record.identity} {record.camera} {record.modality}"
            for prefix, role, images in (("", "train", training), ("", "test", test), ("source ", "train", borrowed))
            for record, digest in images.items()
        }
        for record in training:
            if tracks and record.track is not None:
                listing[record.path] += f" {record.track} {record.time} {record.camera in dataset.cameras}"
        for key, path in _named_files(config):
            listing[f"the file of {key}"] = file_digest(path)
            if key.startswith(("model.weights", "labeler.checkpoints")):
                seen[f"{path} trained on"] = set(read_description(path).get("trained_on", ()))
        for who, known in seen.items():
            refuse_seen(who, known, dataset, test)
        return cls(listing, heapq.nsmallest(REMEMBERED, set().union(*seen.values())), training_people(dataset), code)

    def digest(self) -> str:
        return digest_of([self.listing])

    def changes_from(self, earlier: Mapping[str, str]) -> str:
        kinds = {
            "added": self.listing.keys() - earlier.keys(),
            "removed": earlier.keys() - self.listing.keys(),
            "changed": {name for name, was in earlier.items() if self.listing.get(name, was) != was},
        }
        return "; ".join(f"{len(names):,} {kind}, such as {min(names)}" for kind, names in kinds.items() if names)


def digests(dataset: Dataset, records: Sequence[Record]) -> dict[Record, Digests]:
    def digest_part(start: int) -> list[Digests]:
        return [_digests(dataset.root / record.path) for record in records[start : start + 64]]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = [each for part in pool.map(digest_part, range(0, len(records), 64)) for each in part]
    return dict(zip(records, found, strict=True))


def names_of(dataset: Dataset, records: Iterable[Record]) -> set[str]:
    return {dataset.names.get(each, str(each)) for each in {record.identity for record in records} - {UNKNOWN}}


def training_people(dataset: Dataset) -> list[str]:
    # Some benchmarks number each half from 0, and there a number names nobody in particular.
    return sorted(names_of(dataset, dataset.train) - names_of(dataset, dataset.test))


def holds_training_images(dataset: Dataset, listing: Mapping[str, str]) -> bool:
    """Whether this is the set that a run trained on: it lists one of those files, or its folder still has one."""
    trained = {path: line.split()[0] for path, line in listing.items() if line.split()[1:2] == ["train"]}
    known, paths = set(trained.values()), [*(record.path for record in dataset.train), *trained]
    return any(file.is_file() and file_digest(file) in known for file in map(dataset.root.joinpath, paths))


def refuse_seen(who: str, known: Iterable[str], dataset: Dataset, test: Mapping[Record, Digests]) -> None:
    leaked = _all(test).intersection(known)
    if leaked and dataset.expected:
        # A repeat within a benchmark's own published split is part of that benchmark.
        leaked -= _all(digests(dataset, dataset.train))
    if paths := [record.path for record, digest in test.items() if leaked.intersection(digest)]:
        raise UsageError(
            f"{who} {len(paths)} of these test images, such as {min(paths)}, so the score would be false. "
            "Test on other people: under RegDB, on the model's own trial."
        )


def _digests(path: Path) -> Digests:
    file = file_digest(path)
    try:
        pixels = np.ascontiguousarray(read_image(path))
    except UsageError:  # It stops the run only if it is used.
        return Digests(file, file)
    return Digests(file, hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:16])


def _all(images: Mapping[Record, Digests]) -> set[str]:
    return {digest for pair in images.values() for digest in pair}


def _named_files(config: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """Starting weights, label files, and any file among a plugin's options."""
    for key, value in flatten({part: config[part] for part in ("model", "labeler", "assigner", "method")}).items():
        named = {f"{key}[{n}]": each for n, each in enumerate(value)} if isinstance(value, list) else {key: value}
        for name, text in named.items():
            if isinstance(text, str) and Path(text).is_absolute() and Path(text).is_file():
                yield name, Path(text)
