"""Finding image files in folders that are nested in any way."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from reidkit.data.layout import IMAGE_SUFFIXES, is_hidden
from reidkit.errors import UsageError

logger = logging.getLogger(__name__)

Place = str | os.PathLike[str]


def find_images(places: Place | Iterable[Place]) -> list[Path]:
    """Each named file, and the images under each named folder in code-point order. A repeat is dropped."""
    found: list[Path] = []
    for place in map(Path, [places] if isinstance(places, str | os.PathLike) else places):
        if not place.exists():
            raise UsageError(f"{place}: no such file or folder.")
        found += images_under(place) if place.is_dir() else [_named_in_unicode(place)]
    return list(dict.fromkeys(found))


def images_under(folder: Path) -> list[Path]:
    names, others = [], Counter[str]()
    for name in walk(folder):
        if name.lower().endswith(IMAGE_SUFFIXES):
            names.append(name)
        else:
            others[Path(name).suffix.lower() or "no suffix"] += 1
    passed_over = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(5))
    if not names:
        also = f" Its other files: {passed_over}." if others else ""
        raise UsageError(f"{folder} holds no {', '.join(IMAGE_SUFFIXES)} files.{also}")
    if others:
        logger.info("%s: passing over other kinds of file: %s.", folder, passed_over)
    return sorted((_named_in_unicode(Path(name)) for name in names), key=lambda path: path.parts)


def walk(folder: Path) -> Iterator[str]:
    """The files at any depth that are not hidden."""

    def fail(error: OSError) -> None:
        raise error

    # Links are followed, so a folder can come up again, even inside itself.
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (f"{parent}{os.sep}{name}" for name in files if not is_hidden(name))


def _named_in_unicode(path: Path) -> Path:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UsageError(f"The name {str(path)!a} is not valid UTF-8, so it cannot be stored. Rename it.") from None
    return path
