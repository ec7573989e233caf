"""What a run reads, by content. It tells what has changed since, and whether a model has seen a test image."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reidkit.config.layers import flatten
from reidkit.data import Dataset, Record
from reidkit.errors import UsageError
from reidkit.files import file_digest, read_description

REMEMBERED = 50_000
"""A model remembers at most this many of its training images, which is then a random sample of them."""


@dataclass(frozen=True)
class Inputs:
    listing: dict[str, str]
    """For each image and named file, its content and whatever the data set says of it."""
    trained_on: list[str]
    """Digests of the training images, those of a source set and of any starting model included."""

    @classmethod
    def take(cls, config: Mapping[str, Any], dataset: Dataset, source: Dataset | None) -> "Inputs":
        """Refuses a run whose score would be false."""
        training, test = digests(dataset, dataset.train), digests(dataset, dataset.test)
        borrowed = digests(source, source.training("visible")) if source else {}
        seen = {"The training set holds": set(training.values()), "The source set holds": set(borrowed.values())}
        listing = {
            prefix + record.path: f"{digest} {role} {record.identity} {record.camera} {record.modality}"
            for prefix, role, images in (("", "train", training), ("", "test", test), ("source ", "train", borrowed))
            for record, digest in images.items()
        }
        for key, path in _named_files(config):
            listing[f"the file of {key}"] = file_digest(path)
            if key.startswith(("model.weights", "labeler.checkpoints")):
                seen[f"{path} trained on"] = set(read_description(path).get("trained_on", ()))
        for who, known in seen.items():
            refuse_seen(who, known, dataset, test)
        return cls(listing, heapq.nsmallest(REMEMBERED, set().union(*seen.values())))

    def digest(self) -> str:
        return hashlib.sha256(repr(self.listing).encode()).hexdigest()[:16]

    def changes_from(self, earlier: Mapping[str, str]) -> str:
        kinds = {
            "added": self.listing.keys() - earlier.keys(),
            "removed": earlier.keys() - self.listing.keys(),
            "changed": {name for name, was in earlier.items() if self.listing.get(name, was) != was},
        }
        return "; ".join(f"{len(names):,} {kind}, such as {min(names)}" for kind, names in kinds.items() if names)


def digests(dataset: Dataset, records: Sequence[Record]) -> dict[Record, str]:
    return {record: file_digest(dataset.root / record.path) for record in records}


def refuse_seen(who: str, known: Iterable[str], dataset: Dataset, test: Mapping[Record, str]) -> None:
    leaked = set(known).intersection(test.values())
    if leaked and dataset.expected:
        # A repeat within a benchmark's own published split is part of that benchmark.
        leaked -= set(digests(dataset, dataset.train).values())
    if paths := [record.path for record, digest in test.items() if digest in leaked]:
        raise UsageError(
            f"{who} {len(paths)} of these test images, such as {min(paths)}, so the score would be false. "
            "Test on other people: under RegDB, on the model's own trial."
        )


def _named_files(config: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """Starting weights, label files, and any file among a plugin's options."""
    for key, value in flatten({part: config[part] for part in ("model", "labeler", "assigner", "method")}).items():
        named = {f"{key}[{n}]": each for n, each in enumerate(value)} if isinstance(value, list) else {key: value}
        for name, text in named.items():
            if isinstance(text, str) and Path(text).is_absolute() and Path(text).is_file():
                yield name, Path(text)
