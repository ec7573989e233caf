"""What a reader returns."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from reidkit.errors import UsageError

Modality = Literal["visible", "infrared"]
MODALITIES: tuple[Modality, ...] = ("visible", "infrared")


class Record(NamedTuple):
    path: str
    """Relative to the root, with forward slashes."""
    identity: int
    camera: int
    modality: Modality


@dataclass(frozen=True)
class Dataset:
    root: Path
    train: Sequence[Record]
    query: Sequence[Record]
    gallery: Sequence[Record]
    """All the images that a protocol may draw its galleries from."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What tells this split from others of the same set, such as RegDB's trial."""

    def __post_init__(self) -> None:
        for role in ("query", "gallery"):
            if not getattr(self, role):
                raise UsageError(f"{self.root} has no {role} images.")
        if both := {record.path for record in self.train} & {record.path for record in self.test}:
            raise UsageError(f"{len(both)} images of {self.root} are listed for both training and test: {min(both)}")

    @property
    def test(self) -> list[Record]:
        return [*self.query, *self.gallery]

    def training(self, modality: Modality) -> list[Record]:
        return [record for record in self.train if record.modality == modality]

    def testing(self, modality: Modality) -> list[Record]:
        return [record for record in self.test if record.modality == modality]

    def fingerprint(self) -> str:
        """A digest of the records and their files' sizes, which survives copying the folder."""
        digest = hashlib.sha256()
        for record in [*self.train, *self.test]:
            digest.update(repr((*record, (self.root / record.path).stat().st_size)).encode())
        return digest.hexdigest()[:16]
