"""The searches that each benchmark prescribes."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import scipy.io
from pydantic import Field

from reidkit.data import MODALITIES, Dataset, Record
from reidkit.errors import UsageError
from reidkit.evaluation.search import Search

SYSU_GALLERY_CAMERAS = {"all": (1, 2, 4, 5), "indoor": (1, 2)}

Folders = dict[tuple[int, int], list[Record]]
NotEmpty = Field(min_length=1)
Trials = Annotated[int, Field(ge=1, le=10)]


@dataclass(frozen=True)
class SysuEvaluator:
    """Infrared queries against galleries drawn from the visible cameras."""

    modes: Annotated[tuple[Literal["all", "indoor"], ...], NotEmpty] = ("all", "indoor")
    shots: Annotated[tuple[Literal[1, 10], ...], NotEmpty] = (1,)
    gallery: Literal["community", "official"] = "community"
    permutations: Path | None = None
    """The data set authors' rand_perm_cam.mat, which the official galleries need."""
    trials: Trials = 10

    def __post_init__(self) -> None:
        if self.gallery == "community" and (10 in self.shots or self.permutations):
            raise UsageError("multi-shot search and permutations belong to gallery=official; set that too.")
        if self.gallery == "official" and self.permutations is None:
            raise UsageError(
                "gallery=official needs permutations=FILE, the rand_perm_cam.mat of the wuancong/SYSU-MM01 repository."
            )

    def __call__(self, dataset: Dataset) -> list[Search]:
        searches = []
        for mode in self.modes:
            folders = group_by_folder(dataset.gallery, SYSU_GALLERY_CAMERAS[mode])
            for shots in self.shots:
                if self.permutations:
                    galleries = official_galleries(folders, self.permutations, shots, self.trials)
                else:
                    galleries = community_galleries(folders, self.trials)
                details = {"direction": "infrared_to_visible", "shots": shots, "gallery": self.gallery}
                name = mode if shots == 1 else f"{mode}_multi"
                searches.append(Search(name, "sysu", dataset.query, galleries, details))
        return searches


@dataclass(frozen=True)
class RegdbEvaluator:
    """Every test image of one modality against every one of the other."""

    modes: Annotated[tuple[Literal["visible_to_thermal", "thermal_to_visible"], ...], NotEmpty] = (
        "visible_to_thermal",
        "thermal_to_visible",
    )

    def __call__(self, dataset: Dataset) -> list[Search]:
        visible, thermal = map(dataset.testing, MODALITIES)
        roles = {"visible_to_thermal": (visible, [thermal]), "thermal_to_visible": (thermal, [visible])}
        return [Search(mode, "regdb", *roles[mode], dataset.details) for mode in self.modes]


@dataclass(frozen=True)
class LlcmEvaluator:
    """Every test image of one modality against galleries drawn from the other."""

    modes: Annotated[tuple[Literal["infrared_to_visible", "visible_to_infrared"], ...], NotEmpty] = (
        "infrared_to_visible",
        "visible_to_infrared",
    )
    trials: Trials = 10

    def __call__(self, dataset: Dataset) -> list[Search]:
        visible, infrared = map(dataset.testing, MODALITIES)
        roles = {"infrared_to_visible": (infrared, visible), "visible_to_infrared": (visible, infrared)}
        searches = []
        for mode in self.modes:
            queries, pool = roles[mode]
            galleries = community_galleries(group_by_folder(pool, range(1, 10)), self.trials)
            searches.append(Search(mode, "llcm", queries, galleries, {"shots": 1, "gallery": "community"}))
        return searches


class MarketEvaluator:
    """Every query against the whole gallery, as on Market-1501, MSMT17 and DukeMTMC-reID."""

    def __call__(self, dataset: Dataset) -> list[Search]:
        return [Search("single_query", "market", dataset.query, [dataset.gallery], dataset.details)]


class FolderEvaluator:
    """A manifest's test images in both directions, or its queries against its gallery. With neither, no search."""

    def __call__(self, dataset: Dataset) -> list[Search]:
        if not dataset.test:
            return []
        if dataset.details.get("roles") == "listed":
            protocol = "market" if dataset.details["cameras"] else "regdb"
            return [Search("query_to_gallery", protocol, dataset.query, [dataset.gallery])]
        visible, infrared = map(dataset.testing, MODALITIES)
        return [
            Search("infrared_to_visible", "regdb", infrared, [visible]),
            Search("visible_to_infrared", "regdb", visible, [infrared]),
        ]


def group_by_folder(records: Sequence[Record], cameras: Sequence[int]) -> Folders:
    """The images of each (identity, camera), all in ascending order."""
    folders: Folders = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.identity, record.camera, record.path)):
        if record.camera in cameras:
            folders[record.identity, record.camera].append(record)
    if not folders:
        raise UsageError(f"There is no test image from the gallery cameras {list(cameras)}. See evaluation.modes.")
    return folders


def community_galleries(folders: Folders, trials: int) -> list[list[Record]]:
    """The draws of mangye16/Cross-Modal-Re-ID-baseline, which most papers report."""
    generators = [random.Random(trial) for trial in range(trials)]
    return [[generator.choice(images) for images in folders.values()] for generator in generators]


def official_galleries(folders: Folders, path: Path, shots: int, trials: int) -> list[list[Record]]:
    try:
        permutations = scipy.io.loadmat(str(path), appendmat=False)["rand_perm_cam"]
    except (OSError, ValueError, KeyError, IndexError, scipy.io.matlab.MatReadError) as error:
        raise UsageError(f"{path} is not the authors' rand_perm_cam.mat: {error}") from None
    galleries: list[list[Record]] = [[] for _ in range(trials)]
    for camera in sorted({camera for _, camera in folders}):
        people = permutations[camera - 1, 0][:, 0]
        for identity in sorted({identity for identity, _ in folders}):
            images = folders.get((identity, camera), [])
            expected = people[identity - 1].shape[1] if 0 < identity <= len(people) else 0
            if len(images) != expected:
                raise UsageError(
                    f"cam{camera}/{identity:04d} holds {len(images)} images, and {path.name} expects {expected}. "
                    "The official galleries need a complete copy of SYSU-MM01."
                )
            for trial, gallery in enumerate(galleries if images else []):
                gallery += [images[number - 1] for number in people[identity - 1][trial, :shots]]
    return galleries
