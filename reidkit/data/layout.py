"""The rules that all readers share for folders and index files."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from reidkit.data.records import Modality, Record
from reidkit.errors import UsageError
from reidkit.utils.files import read_text

PADDING = ' \t\N{NO-BREAK SPACE},;"'
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def find_root(folder: Path, name: str, contents: str, is_root: Callable[[Path], bool]) -> Path:
    """The data set's own root, which unzipping may have put up to two levels down."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Set data.root to your copy of {name}.")
    level = [folder]
    for _ in range(3):
        found = [candidate for candidate in level if is_root(candidate)]
        if len(found) > 1:
            raise UsageError(f"{folder} holds several copies of {name}: {found[0]} and {found[1]}. Name one.")
        if found:
            return found[0]
        level = [child for parent in level for child in sorted(parent.glob("*/")) if not is_hidden(child.name)]
    raise UsageError(f"{folder} does not hold {name}: found no folder with {contents}, up to two levels down.")


def image_names(folder: Path) -> list[str]:
    """The image files directly inside a folder, in code-point order. A missing folder has none."""
    names = (path.name for path in folder.iterdir()) if folder.is_dir() else ()
    return sorted(name for name in names if name.lower().endswith(IMAGE_SUFFIXES) and not is_hidden(name))


def folder_records(
    root: Path, identities: Sequence[int], cameras: Sequence[int], modality: Modality, prefix: str = ""
) -> list[Record]:
    """The images under cam<camera>/<identity>/, by identity, then camera, then name."""
    folders = [(f"{prefix}cam{camera}/{who:04d}", who, camera) for who in identities for camera in cameras]
    return [
        Record(f"{folder}/{name}", identity, camera, modality)
        for folder, identity, camera in folders
        for name in image_names(root / folder)
    ]


def clean_path(text: str) -> str:
    """A listed path in the form that records use."""
    return posixpath.normpath(text.strip().replace("\\", "/"))


def spellings(path: str) -> list[str]:
    """macOS stores an accent apart from its letter, and other systems with it, so a list may have either."""
    return [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]


def read_id_list(path: Path) -> list[int]:
    """The identities of a comma-separated list, in ascending order."""
    fields = re.findall(r'[^\s,;"]+', read_text(path))
    for text in fields:
        if not re.fullmatch(r"\d{1,18}", text):
            raise UsageError(f"{path} must list identity numbers, but it holds '{text:.40}'.")
    return sorted({int(text) for text in fields})


def read_path_list(path: Path, root: Path) -> list[tuple[str, int]]:
    """The `<relative path> <label>` lines of a list, in file order."""
    entries: dict[str, int] = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        # A spreadsheet adds its own separator, quotes and empty cells.
        if not (text := line.strip(PADDING)):
            continue
        name = text.rstrip("0123456789")
        if not (0 < len(text) - len(name) <= 18 and name and name[-1] in PADDING):
            raise UsageError(f"{path}, line {number}: expected '<path> <label>', found '{line:.80}'.")
        image = clean_path(name.rstrip(PADDING))
        if not (root / image).is_file():
            raise UsageError(f"{path}, line {number}: the image {root / image} does not exist.")
        if image in entries:
            raise UsageError(f"{path}, line {number}: {image} is listed twice.")
        entries[image] = int(text[len(name) :])
    return list(entries.items())


def name_fields(path: str, pattern: str, form: str) -> tuple[int, ...]:
    """The numbers that `pattern` captures at the start of a file's name."""
    match = re.match(pattern, posixpath.basename(path))
    if not match:
        raise UsageError(f"The name of {path} is not of the form {form}.")
    return tuple(map(int, match.groups()))


def number_identities(records: Sequence[Record]) -> list[Record]:
    """Map training identities to 0, 1, ... in ascending order, with one map for both modalities."""
    numbers = {identity: number for number, identity in enumerate(sorted({record.identity for record in records}))}
    return [record._replace(identity=numbers[record.identity]) for record in records]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
