"""SYSU-MM01 (Wu et al., ICCV 2017): four visible and two near-infrared cameras."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from reidkit.data.layout import find_root, folder_records, number_identities, read_id_list
from reidkit.data.records import Dataset, Modality, Record, lacking
from reidkit.errors import UsageError

CAMERAS: dict[Modality, tuple[int, ...]] = {"visible": (1, 2, 4, 5), "infrared": (3, 6)}


@dataclass(frozen=True)
class SysuMM01:
    """SYSU-MM01 as distributed. It trains on the train and val identities, as published methods do."""

    root: Path
    evaluator: ClassVar[str] = "sysu"

    def read(self) -> Dataset:
        dataset = read_sysu_layout(self.root)
        return dataset.expecting("SYSU-MM01", 22_258, 11_909, 3_803, 6_775, cameras=range(1, 7), gaps=_gaps(dataset))


def read_sysu_layout(folder: Path) -> Dataset:
    root = find_root(folder, "SYSU-MM01", "exp/ and cam1/ to cam6/", _is_root)
    train, val, test = _listed(root)
    people = sorted({*train, *val})
    if both := set(people) & set(test):
        raise UsageError(f"{root / 'exp'} lists the identities {sorted(both)} for both training and test.")
    training = number_identities(_records(root, people, "visible") + _records(root, people, "infrared"))
    return Dataset(root, training, query=_records(root, test, "infrared"), gallery=_records(root, test, "visible"))


def _listed(root: Path) -> list[list[int]]:
    return [read_id_list(root / "exp" / f"{split}_id.txt") for split in ("train", "val", "test")]


def _gaps(dataset: Dataset) -> list[str]:
    people, gaps = [who for split in _listed(dataset.root) for who in split], []
    for modality in CAMERAS:
        records = dataset.training(modality) + dataset.testing(modality)
        gaps += lacking(f"{modality} images of the identities", people, (int(r.path.split("/")[1]) for r in records))
    return gaps


def _is_root(folder: Path) -> bool:
    return (folder / "exp").is_dir() and any(folder.glob("cam[1-6]"))


def _records(root: Path, identities: list[int], modality: Modality) -> list[Record]:
    return folder_records(root, identities, CAMERAS[modality], modality)
