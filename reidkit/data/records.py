"""What a reader returns."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from reidkit.errors import UsageError, suggest

logger = logging.getLogger(__name__)

Modality = Literal["visible", "infrared"]
MODALITIES: tuple[Modality, ...] = ("visible", "infrared")
MODALITY_WORDS: dict[str, Modality] = {
    **dict.fromkeys(("visible", "vis", "rgb"), MODALITIES[0]),
    **dict.fromkeys(("infrared", "ir", "nir", "thermal"), MODALITIES[1]),
}
UNKNOWN = -1
"""The identity of a training image of which none is known."""
SPLITS = ("visible training", "infrared training", "query", "gallery")


def check_modality(modality: str) -> None:
    if modality not in MODALITIES:
        raise UsageError(f"Unknown modality '{modality}'. {suggest(modality, MODALITIES)}")


def lacking(what: str, expected: Iterable[Any], found: Iterable[Any]) -> list[str]:
    """A sentence that names the first few of what is expected and not found, if there are any."""
    missing = sorted(set(expected) - set(found))
    more = f" and {len(missing) - 20:,} more" if len(missing) > 20 else ""
    return [f"It has no {what} {', '.join(map(str, missing[:20]))}{more}."] if missing else []


def digest_of(rows: Iterable[object]) -> str:
    """Sixteen hexadecimal digits that stand for a listing of plain values."""
    return hashlib.sha256("".join(map(repr, rows)).encode()).hexdigest()[:16]


class Record(NamedTuple):
    path: str
    """Relative to the root, with forward slashes."""
    identity: int
    camera: int
    modality: Modality
    track: str | None = None
    """A tracker's name for one person, which holds under this camera only."""
    time: float | None = None
    """In seconds, on one clock for the whole data set."""


@dataclass(frozen=True)
class Dataset:
    root: Path
    train: Sequence[Record]
    query: Sequence[Record]
    gallery: Sequence[Record]
    """All the images that a protocol may draw its galleries from."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What tells this split from others of the same set, such as RegDB's trial."""
    expected: Mapping[str, int] = field(default_factory=dict)
    """A benchmark's published `counts`."""
    names: Mapping[int, str] = field(default_factory=dict)
    """The normalised name of each identity number, where the numbers are the reader's own, as with a manifest."""
    cameras: Mapping[int, str] = field(default_factory=dict)
    """The normalised name of each camera number that a manifest names."""
    track_problem: str | None = None
    """Why a manifest's tracks and times could not be read. It stops only the runs that would use them."""

    def __post_init__(self) -> None:
        if bool(self.query) != bool(self.gallery):
            raise UsageError(f"{self.root} has no {'gallery' if self.query else 'query'} images.")
        if both := {record.path for record in self.train} & {record.path for record in self.test}:
            raise UsageError(f"{len(both)} images of {self.root} are listed for both training and test: {min(both)}")

    @property
    def test(self) -> list[Record]:
        return [*self.query, *self.gallery]

    def training(self, modality: Modality) -> list[Record]:
        return [record for record in self.train if record.modality == modality]

    def require_training(self, modalities: Sequence[Modality]) -> None:
        for modality in modalities:
            if not self.training(modality):
                advice = " For visible images alone, set method.name=none." if modality == "infrared" else ""
                raise UsageError(f"{self.root} has no {modality} training images.{advice}")

    def identities(self, modality: Modality) -> Tensor:
        """Of the training images."""
        return torch.tensor([record.identity for record in self.training(modality)], dtype=torch.long)

    def testing(self, modality: Modality) -> list[Record]:
        return [record for record in self.test if record.modality == modality]

    def counts(self) -> dict[str, int]:
        return dict(zip(SPLITS, map(len, (*map(self.training, MODALITIES), self.query, self.gallery)), strict=True))

    def expecting(self, name: str, *counts: int, cameras: Iterable[int] = (), gaps: Iterable[str] = ()) -> "Dataset":
        """The set with its published counts. A copy that differs gets a warning, since subsets are legitimate.

        The warning names those of `cameras` that have no images, and adds the reader's sentences in `gaps`.
        """
        if not self.query:
            raise UsageError(f"{self.root} has no query images.")
        found, expected = self.counts(), dict(zip(SPLITS, counts, strict=True))
        differences = ", ".join(
            f"{found[split]:,} {split} images (expected {count:,})"
            for split, count in expected.items()
            if found[split] != count
        )
        if differences:
            unseen = lacking("images from the cameras", cameras, (each.camera for each in (*self.train, *self.test)))
            summary = f"This is not the whole of {name}, so scores are not comparable: {differences}."
            logger.warning("%s", " ".join([summary, *unseen, *gaps]))
        return replace(self, expected=expected)

    def fingerprint(self) -> str:
        """A digest of the records and their files' sizes, which survives copying the folder."""
        # Stored checkpoints hold this digest, so a field that `Record` gains must stay out of it.
        return digest_of(
            (each.path, each.identity, each.camera, each.modality, (self.root / each.path).stat().st_size)
            for each in (*self.train, *self.test)
        )
