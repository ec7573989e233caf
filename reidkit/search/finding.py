"""The rows that hold given files, also where those have moved or gone."""

import os
from collections.abc import Sequence
from pathlib import Path

from reidkit.data.walking import Place
from reidkit.errors import UsageError
from reidkit.search.items import manifest_items
from reidkit.search.store import Catalogue, Entry
from reidkit.utils.catalogue import hashed
from reidkit.utils.files import file_digest


def has_gone(entry: Entry) -> bool:
    """A file that may not be looked at raises an error, and does not count as gone."""
    return bool(entry.digest) and not Path(entry.path).exists()


def same_picture(catalogue: Catalogue, entry: Entry, taken: set[int]) -> tuple[int, Entry] | None:
    """The row that already holds this file's vector: under its path, or under one from which it has moved."""
    if not entry.digest:
        return None
    if (found := catalogue.at_path(entry.path)) and (found[1].digest, found[1].modality) == (
        entry.digest,
        entry.modality,
    ):
        return found
    twins = catalogue.entries(
        "digest = ? AND infrared = ? LIMIT 64", hashed(entry.digest), entry.modality == "infrared"
    )
    return next(((row, old) for row, old in twins if row not in taken and has_gone(old)), None)


def rows_at(catalogue: Catalogue, places: Sequence[Place]) -> set[int]:
    """A place that is no stored path is taken for a folder, which costs one pass over the records."""
    rows, folders = set(), []
    for place in (os.fspath(each) for each in places):
        if not place:
            raise UsageError("An empty path names no image.")
        if found := catalogue.at_path(place) or catalogue.at_path(str(Path(place).resolve())):
            rows.add(found[0])
        elif Path(place).suffix.lower() == ".csv":
            rows |= rows_at(catalogue, [item.label() for item in manifest_items(Path(place))])
        elif Path(place).is_file():  # It may have moved since it was added.
            twins = catalogue.entries("digest = ?", hashed(file_digest(Path(place))))
            rows.update(row for row, entry in twins if has_gone(entry))
        else:
            folders.append(str(Path(place).resolve()).rstrip(os.sep) + os.sep)
    if starts := tuple(folders):
        rows.update(row for row, entry in catalogue.entries("1") if entry.path.startswith(starts))
    return rows
