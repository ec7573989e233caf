"""An index's files. Vectors are only appended, and count from the moment that the catalogue commits them."""

import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from reidkit.errors import UsageError
from reidkit.inference import MODEL_FILE
from reidkit.options import Count, Natural
from reidkit.utils import formats
from reidkit.utils.files import held, replacing

CATALOGUE = "index.sqlite"
SCHEMA = """
CREATE TABLE about (format INTEGER, model TEXT, width INTEGER, backend TEXT, rows INTEGER, images INTEGER);
CREATE TABLE images (row INTEGER PRIMARY KEY, path TEXT UNIQUE, modality TEXT, digest TEXT);
"""


class About(NamedTuple):
    format: int
    model: str
    """The digest of the model file."""
    width: Count
    backend: str
    rows: Natural
    """This counts the vector file's rows. An image that changed has left a row that nothing refers to."""
    images: Natural


ABOUT = TypeAdapter(About)


class Entry(NamedTuple):
    path: str
    modality: str
    digest: str


def _format(database: sqlite3.Connection) -> object:
    return database.execute("SELECT format FROM about").fetchone()[0]


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.catalogue, self.model = folder / CATALOGUE, folder / MODEL_FILE
        self.vector_file, self.codes = folder / "vectors.f32", folder / "codes.faiss"

    def create(self, model: Path, digest: str, width: int) -> None:
        """Built aside, so that an interrupted attempt leaves no folder that is half an index."""
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise UsageError(f"{self.folder} is not an index, a new folder or an empty one. Choose another --output.")
        with replacing(self.folder.absolute()) as scratch:
            scratch.mkdir()
            shutil.copyfile(model, scratch / MODEL_FILE)
            (scratch / self.vector_file.name).touch()
            with closing(sqlite3.connect(scratch / CATALOGUE)) as database, database:
                database.executescript(SCHEMA)
                database.execute(
                    "INSERT INTO about VALUES (?, ?, ?, 'exact', 0, 0)", (formats.INDEX.version, digest, width)
                )
            if self.folder.exists():
                self.folder.rmdir()

    def about(self) -> About:
        with self._database() as database:
            if formats.INDEX.check(_format(database), self.catalogue) < formats.INDEX.version:
                # All the steps or none. The version is read again, since another process may have been first.
                database.execute("BEGIN IMMEDIATE")
                formats.INDEX.migrate(database, _format(database), self.catalogue)
                database.execute("UPDATE about SET format = ?", (formats.INDEX.version,))
            return ABOUT.validate_python(database.execute(f"SELECT {', '.join(About._fields)} FROM about").fetchone())

    def vectors(self, about: About) -> np.ndarray:
        self._check_length(about)
        return np.memmap(self.vector_file, "<f4", "r", shape=(about.rows, about.width))

    def at_rows(self, rows: Iterable[int]) -> dict[int, Entry]:
        with self._database() as database:
            found = (database.execute("SELECT * FROM images WHERE row = ?", (row,)).fetchone() for row in rows)
            return {cells[0]: Entry(*cells[1:]) for cells in found if cells}

    def lacking(self, entries: Iterable[Entry]) -> list[Entry]:
        query = "SELECT 1 FROM images WHERE path = ? AND modality = ? AND digest = ?"
        with self._database() as database:
            return [entry for entry in entries if not database.execute(query, entry).fetchone()]

    def writing(self) -> AbstractContextManager[None]:
        return held(self.folder, f"Another process is adding to {self.folder}.")

    def append(self, entries: Sequence[Entry], vectors: np.ndarray) -> None:
        about = self.about()
        with self.vector_file.open("r+b") as file:
            file.seek(self._check_length(about))
            file.write(np.ascontiguousarray(vectors, "<f4").data)
            file.flush()
            os.fsync(file.fileno())
        with self._database() as database:
            known = sum(
                database.execute("DELETE FROM images WHERE path = ?", (entry.path,)).rowcount for entry in entries
            )
            numbered = ((row, *entry) for row, entry in enumerate(entries, start=about.rows))
            database.executemany("INSERT INTO images VALUES (?, ?, ?, ?)", numbered)
            database.execute("UPDATE about SET rows = rows + ?1, images = images + ?1 - ?2", (len(entries), known))

    def set_backend(self, backend: str) -> None:
        with self._database() as database:
            database.execute("UPDATE about SET backend = ?", (backend,))

    def _check_length(self, about: About) -> int:
        if self.vector_file.stat().st_size < (length := 4 * about.rows * about.width):
            raise UsageError(f"{self.vector_file} has been cut short. Copy the index again, or build a new one.")
        return length

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        if not self.catalogue.is_file():
            raise UsageError(f"{self.folder} is not an index: it has no {CATALOGUE}. `reidkit index` makes one.")
        try:
            with closing(sqlite3.connect(self.catalogue, timeout=60)) as database, database:
                yield database
        except UsageError:
            raise
        except (sqlite3.Error, ValueError, TypeError) as error:
            raise UsageError(f"{self.catalogue} cannot be used: {error}.") from None
