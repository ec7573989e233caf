"""A user's own images."""

import logging
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from reidkit.data.checking import readable
from reidkit.data.layout import IMAGE_SUFFIXES, find_root, is_hidden
from reidkit.data.manifest import HELD_OUT, Row, dataset_of, read_manifest
from reidkit.data.records import MODALITIES, MODALITY_WORDS, Dataset, Modality
from reidkit.data.spectrum import MIXED_PALETTES, looks_of
from reidkit.data.walking import images_under, walk
from reidkit.errors import UsageError

logger = logging.getLogger(__name__)

MANIFEST = "manifest.csv"
SAMPLED = 256
"""About this many images of each modality are looked at for false colour."""


@dataclass(frozen=True)
class Folder:
    """Your own crops: the folders visible/ and infrared/, or whatever a CSV manifest lists."""

    root: Path | None = None
    """By default, the manifest's folder."""
    manifest: Path | None = None
    """By default, the root's manifest.csv if it has one."""
    skip_unreadable: bool = False
    evaluator: ClassVar[str] = "folder"

    def __post_init__(self) -> None:
        if self.root is None and self.manifest is None:
            raise ValueError("root is required. Add data.root=FOLDER, or data.manifest=FILE.csv, to the command.")

    def read(self) -> Dataset:
        root, manifest = self._locate()
        rows, track_problem = _rows_of_manifest(manifest, root) if manifest else (_rows_of_folders(root), None)
        if manifest and (unlisted := _unlisted(root, rows)):
            logger.warning("%s leaves out %d images, such as %s. They are not used.", manifest, *unlisted)
        if not manifest:
            _account_for(root)
        if self.skip_unreadable:
            kept = set(readable([root / row.path for row in rows]))
            rows = [row for row in rows if root / row.path in kept]
        _check_palettes(root, rows)
        return replace(dataset_of(rows, root), track_problem=track_problem)

    def _locate(self) -> tuple[Path, Path | None]:
        if self.manifest:
            return self.root or self.manifest.parent, self.manifest
        assert self.root is not None
        if self.root.is_file():
            raise UsageError(f"data.root must be a folder. If {self.root} is a manifest, name it in data.manifest.")
        root = find_root(self.root, "the images", f"visible/ and infrared/, or {MANIFEST}", _is_root)
        if len(manifests := manifests_in(root)) > 1:
            raise UsageError(f"{root} has both {manifests[0].name} and {manifests[1].name}. Name one in data.manifest.")
        return root, next(iter(manifests), None)


def _is_root(folder: Path) -> bool:
    # One folder called thermal_2024/ is more likely to hold the set than to be a part of it.
    folders = _modality_folders(folder)
    plain = any(each.name.lower() in MODALITY_WORDS for each in folders)
    return bool(manifests_in(folder)) or plain or len(set(folders.values())) > 1


def manifests_in(root: Path) -> list[Path]:
    # Windows hides suffixes, so a file that is saved as manifest.csv can get a second one.
    return sorted(path for path in root.glob("*.*") if re.fullmatch(r"manifest(\.csv)+(\.txt)?", path.name.lower()))


def _modality_folders(root: Path) -> dict[Path, Modality]:
    """Those with one modality among the words of their names, such as infrared/ and IR_night/."""
    found = {}
    for folder in sorted(root.glob("*/")):
        named = {MODALITY_WORDS[word] for word in _words(folder) if word in MODALITY_WORDS}
        if len(named) == 1 and not is_hidden(folder.name):
            found[folder] = named.pop()
    return found


def _words(path: Path) -> list[str]:
    return re.findall(r"[^\W\d_]+", path.name.lower())


def _rows_of_manifest(manifest: Path, root: Path) -> tuple[list[Row], str | None]:
    """The rows, and what is wrong with their tracks or times. Most runs use neither, and need not stop for that."""
    try:
        return read_manifest(manifest, root), None
    except UsageError as error:
        problem = str(error)
    rows = read_manifest(manifest, root, tracks=False)
    logger.warning("Tracks and times cannot be used. %s", problem)
    return rows, problem


def _rows_of_folders(root: Path) -> list[Row]:
    return [
        Row(path.relative_to(root).as_posix(), modality)
        for folder, modality in _modality_folders(root).items()
        if folder.name.lower() in MODALITY_WORDS or _holds_images(folder)
        for path in images_under(folder)
    ]


def _holds_images(folder: Path) -> bool:
    return any(name.lower().endswith(IMAGE_SUFFIXES) for name in walk(folder))


def _account_for(root: Path) -> None:
    """With no manifest in use, nothing in the root may be left out, or trained on by mistake, without a word."""
    used = _modality_folders(root)
    for path in sorted(path for path in root.iterdir() if not is_hidden(path.name)):
        if path in used:
            if set(_words(path)) & set(HELD_OUT):
                raise UsageError(f"{path} would be trained on. Move it away, or give it a split in a {MANIFEST}.")
            if path.name.lower() not in MODALITY_WORDS:
                logger.info("Reading %s as %s images.", path, used[path])
        elif path.is_file() and path.name.lower().startswith("manifest"):
            raise UsageError(f"{path} would be ignored. Save it as {MANIFEST}, name it in data.manifest, or move it.")
        elif _holds_images(path) if path.is_dir() else path.name.lower().endswith(IMAGE_SUFFIXES):
            logger.warning("%s is not used, since it is not in a folder that is named for one modality.", path)


def _check_palettes(root: Path, rows: list[Row]) -> None:
    """False colour among the visible images, or beside grey thermal, would cost accuracy and raise no error."""
    for modality in MODALITIES:
        own, cameras = [row for row in rows if row.modality == modality], defaultdict(list)
        for row in own:
            cameras[row.camera or "/".join(posixpath.dirname(row.path).split("/")[:2])].append(root / row.path)
        groups = list(cameras.values())[:: 1 + len(cameras) // SAMPLED]
        samples = [paths[:: 1 + len(paths) * len(groups) // SAMPLED] for paths in groups]
        looks = dict(zip(paths := [path for sample in samples for path in sample], looks_of(paths), strict=True))
        # One crop of bright clothes can look like false colour.
        false = [[path for path in sample if looks[path] == "false colour"] for sample in samples]
        found = [
            path for some, sample in zip(false, samples, strict=True) if 5 * len(some) > len(sample) for path in some
        ]
        if len(found) > 2 and (modality == "visible" or "monochrome" in looks.values()):
            what = f"Some of the {modality} images, such as {found[0]}, look like false-colour thermal."
            logger.warning("%s %s", what, MIXED_PALETTES)


def _unlisted(root: Path, rows: list[Row]) -> tuple[int, str] | None:
    """How many images of the modalities's folders the manifest lacks, and the first of them."""
    try:
        missing = {row.path for row in _rows_of_folders(root)} - {row.path for row in rows}
    except UsageError:  # With a manifest, the folders may hold anything.
        return None
    return (len(missing), min(missing)) if missing else None
