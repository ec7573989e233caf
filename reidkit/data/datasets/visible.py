"""The visible-only sets, which serve as source sets or for ordinary unsupervised ReID."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from reidkit.data.layout import find_root, image_names, name_fields, number_identities, read_path_list
from reidkit.data.records import Dataset, Record, lacking

logger = logging.getLogger(__name__)

FOLDERS = ("bounding_box_train", "query", "bounding_box_test")
JUNK = -1
CAMERAS = {"Market-1501": 6, "DukeMTMC-reID": 8, "MSMT17": 15}


@dataclass(frozen=True)
class Market1501:
    """Market-1501 (Zheng et al., ICCV 2015). Junk is dropped, and distractors stay in the gallery."""

    root: Path
    evaluator: ClassVar[str] = "market"

    def read(self) -> Dataset:
        return _read_folders(self.root, "Market-1501", (12_936, 3_368, 15_913))


@dataclass(frozen=True)
class DukeMTMC:
    """DukeMTMC-reID, which has been withdrawn. The reader serves existing copies only."""

    root: Path
    evaluator: ClassVar[str] = "market"

    def read(self) -> Dataset:
        logger.warning("Duke University withdrew DukeMTMC in 2019, because its recording broke the ethics protocol.")
        return _read_folders(self.root, "DukeMTMC-reID", (16_522, 2_228, 17_661))


@dataclass(frozen=True)
class MSMT17:
    """MSMT17 (Wei et al., CVPR 2018), either version."""

    root: Path
    with_val: bool = True
    """Whether to train on the validation list too, as SpCL does."""
    evaluator: ClassVar[str] = "market"

    def read(self) -> Dataset:
        root = find_root(self.root, "MSMT17", "list_train.txt", lambda folder: (folder / "list_train.txt").is_file())
        masked = (root / "mask_train_v2").is_dir()

        def records(name: str, half: str) -> list[Record]:
            folder = f"mask_{half}_v2" if masked else half
            return [
                Record(
                    f"{folder}/{path}",
                    label,
                    name_fields(path, r"\d+_\d+_(\d+)_", "<id>_<n>_<camera>_...")[0],
                    "visible",
                )
                for path, label in read_path_list(root / f"list_{name}.txt", root / folder)
            ]

        training = records("train", "train") + (records("val", "train") if self.with_val else [])
        lists = [training, records("query", "test"), records("gallery", "test")]
        counts = (32_621 if self.with_val else 30_248, 11_659, 82_161)
        return _dataset(root, "MSMT17", lists, counts, {"version": 2 if masked else 1})


def _read_folders(folder: Path, name: str, counts: tuple[int, int, int]) -> Dataset:
    root = find_root(folder, name, "/, ".join(FOLDERS) + "/", lambda each: all((each / f).is_dir() for f in FOLDERS))
    lists = []
    for subfolder in FOLDERS:
        paths = [f"{subfolder}/{image}" for image in image_names(root / subfolder)]
        fields = {path: name_fields(path, r"(-?\d+)_c(\d+)", "<id>_c<camera>...") for path in paths}
        lists.append([Record(path, who, camera, "visible") for path, (who, camera) in fields.items() if who != JUNK])
    return _dataset(root, name, lists, counts, {})


def _dataset(
    root: Path, name: str, lists: list[list[Record]], counts: tuple[int, int, int], details: dict[str, int]
) -> Dataset:
    dataset = Dataset(root, number_identities(lists[0]), lists[1], lists[2], details)
    gaps = lacking("gallery images of the identities", *({each.identity for each in side} for side in lists[1:]))
    return dataset.expecting(name, counts[0], 0, *counts[1:], cameras=range(1, CAMERAS[name] + 1), gaps=gaps)
