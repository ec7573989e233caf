"""RegDB (Nguyen et al., Sensors 2017): one visible and one thermal camera."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, ClassVar

from pydantic import Field

from reidkit.data.layout import find_root, number_identities, read_path_list
from reidkit.data.records import MODALITIES, Dataset, Modality, Record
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
        # A label alone does not tell, since lists may number each half from 0.
        trained, tested = (
            {(PurePosixPath(record.path).parent, record.identity) for record in lists[f"visible {split}"]}
            for split in ("train", "test")
        )
        if both := sorted(folder for folder, _ in trained & tested if folder.name != "Visible"):
            raise UsageError(
                f"Trial {self.trial} of {root} has {len(both)} people in both training and test: {both[0]}"
            )
        training = number_identities(lists["visible train"] + lists["infrared train"])
        dataset = Dataset(root, training, lists["visible test"], lists["infrared test"], {"trial": self.trial})
        return dataset.expecting("RegDB", *[2_060] * 4)

    def _records(self, root: Path, split: str, modality: Modality) -> list[Record]:
        word, camera = ("visible", 1) if modality == "visible" else ("thermal", 2)
        entries = read_path_list(root / "idx" / f"{split}_{word}_{self.trial}.txt", root)
        return [Record(path, label, camera, modality) for path, label in entries]


def _is_root(folder: Path) -> bool:
    return (folder / "Visible").is_dir() and (folder / "Thermal").is_dir()
