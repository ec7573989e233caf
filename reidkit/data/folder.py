"""A user's own images."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from reidkit.data.checking import readable
from reidkit.data.layout import find_root
from reidkit.data.manifest import MODALITY_WORDS, Row, dataset_of, read_manifest
from reidkit.data.records import Dataset
from reidkit.data.walking import images_under
from reidkit.errors import UsageError

logger = logging.getLogger(__name__)

MANIFEST = "manifest.csv"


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
        rows = read_manifest(manifest, root) if manifest else _rows_of_folders(root)
        if manifest and (unlisted := _unlisted(root, rows)):
            logger.warning("%s leaves out %d images, such as %s. They are not used.", manifest, *unlisted)
        if self.skip_unreadable:
            kept = set(readable([root / row.path for row in rows]))
            rows = [row for row in rows if root / row.path in kept]
        return dataset_of(rows, root)

    def _locate(self) -> tuple[Path, Path | None]:
        if self.manifest:
            return self.root or self.manifest.parent, self.manifest
        assert self.root is not None
        if self.root.is_file():
            raise UsageError(f"data.root must be a folder. If {self.root} is a manifest, name it in data.manifest.")
        root = find_root(self.root, "the images", f"visible/ and infrared/, or {MANIFEST}", _is_root)
        return root, next(iter(_manifests(root)), None)


def _is_root(folder: Path) -> bool:
    return bool(_manifests(folder) or _spectrum_folders(folder))


def _manifests(root: Path) -> list[Path]:
    return sorted(path for path in root.glob("*.[cC][sS][vV]") if path.name.lower() == MANIFEST)


def _spectrum_folders(root: Path) -> list[Path]:
    return sorted(folder for folder in root.glob("*/") if folder.name.lower() in MODALITY_WORDS)


def _rows_of_folders(root: Path) -> list[Row]:
    return [
        Row(path.relative_to(root).as_posix(), MODALITY_WORDS[folder.name.lower()])
        for folder in _spectrum_folders(root)
        for path in images_under(folder)
    ]


def _unlisted(root: Path, rows: list[Row]) -> tuple[int, str] | None:
    """How many images of the spectra's folders the manifest lacks, and the first of them."""
    try:
        missing = {row.path for row in _rows_of_folders(root)} - {row.path for row in rows}
    except UsageError:  # With a manifest, the folders may hold anything.
        return None
    return (len(missing), min(missing)) if missing else None
