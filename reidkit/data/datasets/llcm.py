"""LLCM (Zhang and Wang, CVPR 2023): nine cameras that each record both modalities, in low light."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from reidkit.data.layout import (
    find_root,
    folder_records,
    name_fields,
    number_identities,
    read_id_list,
    read_path_list,
)
from reidkit.data.records import Dataset, Modality, Record, lacking

WORDS: dict[Modality, str] = {"visible": "vis", "infrared": "nir"}
TEST_CAMERAS = {"visible": (1, 2, 3, 4, 5, 6, 7, 8, 9), "infrared": (1, 2, 4, 5, 6, 7, 8, 9)}


@dataclass(frozen=True)
class LLCM:
    """LLCM as distributed."""

    root: Path
    evaluator: ClassVar[str] = "llcm"

    def read(self) -> Dataset:
        root = find_root(self.root, "LLCM", "idx/ and test_vis/", _is_root)
        people = read_id_list(root / "idx" / "test_id.txt")
        training = [
            Record(path, label, name_fields(path, r"\d+_c(\d+)_", "<id>_c<camera>_...")[0], modality)
            for modality, word in WORDS.items()
            for path, label in read_path_list(root / "idx" / f"train_{word}.txt", root)
        ]
        query, gallery = _test_records(root, people, "infrared"), _test_records(root, people, "visible")
        dataset = Dataset(root, number_identities(training), query, gallery)
        gaps = []
        for modality, records in zip(WORDS, (gallery, query), strict=True):
            gaps += lacking(f"{modality} test images of the identities", people, (each.identity for each in records))
            cameras = (each.camera for each in records)
            gaps += lacking(f"{modality} test images from the cameras", TEST_CAMERAS[modality], cameras)
        return dataset.expecting("LLCM", 16_946, 13_975, 7_166, 8_680, gaps=gaps)


def _is_root(folder: Path) -> bool:
    return (folder / "idx").is_dir() and (folder / "test_vis").is_dir()


def _test_records(root: Path, people: list[int], modality: Modality) -> list[Record]:
    return folder_records(root, people, TEST_CAMERAS[modality], modality, prefix=f"test_{WORDS[modality]}/")
