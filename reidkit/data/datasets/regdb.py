"""RegDB (Nguyen et al., Sensors 2017): one visible and one thermal camera."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, ClassVar

from pydantic import Field

from reidkit.data.layout import find_root, number_identities, read_path_list
from reidkit.data.records import MODALITIES, Dataset, Modality, Record, lacking
from reidkit.errors import UsageError


@dataclass(frozen=True)
class RegDB:
    """RegDB with the community's split lists. A model trains and is tested on one of the ten trials."""

    root: Path
    trial: Annotated[int, Field(ge=1, le=10)] = 1
    evaluator: ClassVar[str] = "regdb"

    def read(self) -> Dataset:
        root = find_root(self.root, "RegDB", "Visible/ and Thermal/", _is_root)
        if not (root / "idx").is_dir():
            raise UsageError(
                f"{root} has no idx/ folder. It holds the community's ten splits, and scores on a home-made split "
                "are not comparable, so obtain those lists."
            )
        lists = {
            f"{modality} {split}": self._records(root, split, modality)
            for split in ("train", "test")
            for modality in MODALITIES
        }
        trained, tested = (
            {_person(record) for modality in MODALITIES for record in lists[f"{modality} {split}"]}
            for split in ("train", "test")
        )
        if both := sorted(filter(None, trained & tested)):
            raise UsageError(
                f"Trial {self.trial} of {root} has {len(both)} people in both training and test, such as "
                f"person {both[0]}."
            )
        training = number_identities(lists["visible train"] + lists["infrared train"])
        dataset = Dataset(root, training, lists["visible test"], lists["infrared test"], {"trial": self.trial})
        return dataset.expecting("RegDB", *[2_060] * 4, gaps=_gaps(lists))

    def _records(self, root: Path, split: str, modality: Modality) -> list[Record]:
        word, camera = ("visible", 1) if modality == "visible" else ("thermal", 2)
        entries = read_path_list(root / "idx" / f"{split}_{word}_{self.trial}.txt", root)
        return [Record(path, label, camera, modality) for path, label in entries]


def _person(record: Record) -> str | None:
    """By the folder, or else by the end of the name. A label does not tell, since lists may number each half from 0."""
    path = PurePosixPath(record.path)
    if re.search(r"\d", path.parent.name):
        return path.parent.name.lstrip("0") or "0"
    named = re.fullmatch(r".+_[vt]_\d+_0*(\d+)", path.stem)
    return named[1] if named else None


def _gaps(lists: dict[str, list[Record]]) -> list[str]:
    gaps = []
    for split in ("train", "test"):
        found = {modality: set(filter(None, map(_person, lists[f"{modality} {split}"]))) for modality in MODALITIES}
        for modality, people in found.items():
            gaps += lacking(f"{modality} images of the identities", set().union(*found.values()), people)
    listed = set(filter(None, (_person(record) for records in lists.values() for record in records)))
    if listed and all(map(str.isdecimal, listed)):
        gaps += lacking("images of the identities", range(1, 413), map(int, listed))
    return gaps


def _is_root(folder: Path) -> bool:
    return (folder / "Visible").is_dir() and (folder / "Thermal").is_dir()
