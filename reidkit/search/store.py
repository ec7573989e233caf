"""An index's files.

The catalogue says which rows of the vector file count. A writer touches only rows that it calls free, and cannot
commit while a reader is inside `reading`, so a reader never sees a row change.
"""

import json
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from reidkit.data import Modality
from reidkit.data.times import Clock
from reidkit.errors import UsageError
from reidkit.inference import MODEL_FILE
from reidkit.options import Count, Natural
from reidkit.utils import formats
from reidkit.utils.catalogue import FIRST_FORMAT, hashed, record
from reidkit.utils.files import held, remove_partial, replacing

CATALOGUE = "index.sqlite"


class About(NamedTuple):
    format: int
    model: str
    """The digest of the model file."""
    width: Count
    backend: str
    rows: Natural
    """This counts the vector file's rows, with the free ones that removed images have left."""
    images: Natural
    revision: Natural
    """This rises whenever a row changes."""
    clock: Clock | None
    calibration: str | None


class Entry(NamedTuple):
    path: str
    modality: Modality
    digest: str = ""
    """It is empty unless `path` is a file that the index has read."""
    camera: str | None = None
    track: str | None = None
    name: str | None = None
    time: float | None = None


ABOUT, ENTRY = TypeAdapter(About), TypeAdapter(Entry)


class Catalogue:
    """The tables, inside one transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.execute, self._many = database.execute, database.executemany
        self.about = ABOUT.validate_python(self.execute(f"SELECT {', '.join(About._fields)} FROM about").fetchone())

    def entries(self, where: str, *values: object) -> Iterator[tuple[int, Entry]]:
        for row, text in self.execute(
            f"SELECT row, json FROM images JOIN records ON id = record WHERE {where}", values
        ):
            yield row, ENTRY.validate_json(text)

    def at_rows(self, rows: Iterable[int]) -> dict[int, Entry]:
        return dict(self.entries("row IN (SELECT value FROM json_each(?))", json.dumps(list(rows))))

    def at_path(self, path: str) -> tuple[int, Entry] | None:
        return next((found for found in self.entries("path = ?", hashed(path)) if found[1].path == path), None)

    def rows(self, table: str, where: str, *values: object) -> np.ndarray:
        return np.fromiter((row for (row,) in self.execute(f"SELECT row FROM {table} WHERE {where}", values)), np.int64)

    def set(self, **fields: object) -> None:
        self.execute(f"UPDATE about SET {', '.join(f'{name} = :{name}' for name in fields)}", fields)

    def insert(self, rows: Sequence[int], entries: Sequence[Entry]) -> None:
        first = self.execute("SELECT coalesce(max(id), 0) + 1 FROM records").fetchone()[0]
        self._many("INSERT INTO records VALUES (?, ?)", enumerate((record(*entry) for entry in entries), first))
        numbers = (
            (row, number, self.about.revision + 1, *_numbers(entry))
            for number, (row, entry) in enumerate(zip(rows, entries, strict=True), first)
        )
        self._many("INSERT INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", numbers)
        self._many("DELETE FROM free WHERE row = ?", zip(rows))
        self.execute("UPDATE about SET rows = max(rows, ?), images = images + ?", (max(rows) + 1, len(rows)))
        self.set(revision=self.about.revision + 1)

    def delete(self, rows: Sequence[int]) -> None:
        """Blank the images' records. Their vectors are left for `Store.erase_vectors`."""
        blank = "UPDATE records SET json = zeroblob(length(json)) WHERE id = (SELECT record FROM images WHERE row = ?)"
        self._many(blank, zip(rows))
        self._many("DELETE FROM images WHERE row = ?", zip(rows))
        self._many("INSERT INTO free VALUES (?, ?, 0)", ((row, self.about.revision + 1) for row in rows))
        self.execute("UPDATE about SET images = images - ?1, blanks = blanks + ?1", (len(rows),))
        self.set(revision=self.about.revision + 1)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.catalogue, self.model = folder / CATALOGUE, folder / MODEL_FILE
        self.vector_file, self.codes = folder / "vectors.f32", folder / "codes.faiss"
        self._writer, self._reader = threading.Lock(), threading.RLock()
        self._copy: tuple[int, sqlite3.Connection] | None = None

    @property
    def writable(self) -> bool:
        return all(os.access(path, os.W_OK) for path in (self.folder, self.catalogue) if path.exists())

    def create(self, model: Path, digest: str, width: int) -> None:
        """In place, since the folder may be a link or the working one. The catalogue comes first, and marks it."""
        names = {path.name for path in self.folder.iterdir()} if self.folder.is_dir() else set()
        foreign = any(name != ".lock" and not name.startswith(f".{CATALOGUE}.") for name in names)
        if self.folder.is_file() or (foreign and CATALOGUE not in names):
            raise UsageError(f"{self.folder} is not an index, a new folder or an empty one. Choose another --output.")
        self.folder.resolve().mkdir(parents=True, exist_ok=True)
        with self.writing():
            if not self.catalogue.exists():
                with replacing(self.catalogue) as scratch, closing(sqlite3.connect(scratch)) as database, database:
                    database.executescript(FIRST_FORMAT)
                    database.execute("INSERT INTO about VALUES (1, ?, ?, 'exact', 0, 0)", (digest, width))
                    self._migrate(database)
            if self.about().model == digest and not self.model.exists():
                with replacing(self.model) as scratch:
                    shutil.copyfile(model, scratch)

    def about(self) -> About:
        with self.reading() as catalogue:
            return catalogue.about

    @contextmanager
    def reading(self) -> Iterator[Catalogue]:
        """One revision of the index, for one thread at a time."""
        with self._reader, self._database() as database:
            if formats.INDEX.check(_format(database), self.catalogue) < formats.INDEX.version:
                if not self.writable:
                    yield Catalogue(self._migrated_copy(database))
                    return
                # All the steps or none.
                database.execute("BEGIN IMMEDIATE")
                self._migrate(database)
                database.commit()
            database.execute("BEGIN")
            yield Catalogue(database)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Threads that share this store wait their turn. Any other writer is refused."""
        if not self.writable:
            raise UsageError(f"{self.folder} is read-only, so it can only be searched.")
        with self._writer, held(self.folder, f"Another process is writing to {self.folder}. Try again when it ends."):
            remove_partial(self.folder)
            yield

    @contextmanager
    def changing(self) -> Iterator[Catalogue]:
        """One transaction, inside `writing`."""
        with self._database() as database:
            database.execute("BEGIN IMMEDIATE")
            yield Catalogue(database)

    def vectors(self, about: About) -> np.ndarray:
        self._check_length(about)
        return np.memmap(self.vector_file, "<f4", "r", shape=(about.rows, about.width))

    def put(self, entries: Sequence[Entry], vectors: np.ndarray, displaced: Iterable[int] = ()) -> None:
        """Store the images, in place of any at the same paths and of those in the rows `displaced`."""
        with self.changing() as catalogue:
            about, free = catalogue.about, catalogue.rows("free", "1 ORDER BY row LIMIT ?", len(entries)).tolist()
            # So that they are erased again, should these vectors never be committed.
            catalogue.execute("UPDATE free SET erased = 0 WHERE row <= ?", (max(free, default=-1),))
        rows = [*free, *range(about.rows, about.rows + len(entries) - len(free))]
        self._write(about, np.array(rows), vectors)
        with self.changing() as catalogue:
            known = (catalogue.at_path(entry.path) for entry in entries)
            catalogue.delete(sorted({*displaced, *(found[0] for found in known if found)}))
            catalogue.insert(rows, entries)

    def untidy(self) -> bool:
        """Whether a writer stopped before it had erased everything."""
        with self.reading() as catalogue:
            query = "SELECT vacuum OR EXISTS (SELECT 1 FROM free WHERE erased = 0) FROM about"
            return bool(catalogue.execute(query).fetchone()[0])

    def erase_vectors(self) -> None:
        """Zero the free rows, and cut off any that an interrupted writer left at the end."""
        with self.reading() as catalogue:
            about, rows = catalogue.about, catalogue.rows("free", "erased = 0 ORDER BY row")
        self._write(about, rows, np.broadcast_to(np.zeros(about.width, "<f4"), (len(rows), about.width)))
        if self.vector_file.stat().st_size > (length := self._check_length(about)):
            os.truncate(self.vector_file, length)

    def finish_erasing(self) -> None:
        """Note that the free rows are erased. The catalogue is rebuilt after a migration, or if it is mostly blank."""
        with self.changing() as catalogue:
            catalogue.execute("UPDATE free SET erased = 1 WHERE erased = 0")
            if not catalogue.execute("SELECT vacuum OR blanks > images FROM about").fetchone()[0]:
                return
            catalogue.execute("DELETE FROM records WHERE id NOT IN (SELECT record FROM images)")
            catalogue.set(blanks=0, vacuum=1)
        with self._database() as database:
            database.execute("VACUUM")
            database.execute("UPDATE about SET vacuum = 0")

    def _write(self, about: About, rows: np.ndarray, vectors: np.ndarray) -> None:
        """`rows` ascend, and each stretch of up to 4,096 neighbours is one write."""
        self.vector_file.touch()
        self._check_length(about)
        starts = np.flatnonzero((np.diff(rows, prepend=-2) > 1) | (rows % 4096 == 0)).tolist()
        with self.vector_file.open("r+b") as file:
            for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
                file.seek(4 * about.width * int(rows[start]))
                file.write(np.ascontiguousarray(vectors[start:stop], "<f4").data)
            file.flush()
            os.fsync(file.fileno())

    def _check_length(self, about: About) -> int:
        if self.vector_file.stat().st_size < (length := 4 * about.rows * about.width):
            raise UsageError(f"{self.vector_file} has been cut short. Copy the index again, or build a new one.")
        return length

    def _migrate(self, database: sqlite3.Connection) -> None:
        # The version is read again, since another process may have been first.
        formats.INDEX.migrate(database, _format(database), self.catalogue)
        database.execute("UPDATE about SET format = ?", (formats.INDEX.version,))

    def _migrated_copy(self, database: sqlite3.Connection) -> sqlite3.Connection:
        """An older catalogue that cannot be written is brought up to date in memory."""
        modified = self.catalogue.stat().st_mtime_ns
        if self._copy is None or self._copy[0] != modified:
            with sqlite3.connect(":memory:", check_same_thread=False) as copy:
                database.backup(copy)
                self._migrate(copy)
            self._copy = modified, copy
        return self._copy[1]

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        if not self.catalogue.is_file():
            raise UsageError(f"{self.folder} is not an index: it has no {CATALOGUE}. `reidkit index` makes one.")
        try:
            with closing(sqlite3.connect(self.catalogue, timeout=60)) as database, database:
                database.execute("PRAGMA secure_delete = ON")
                yield database
        except UsageError:
            raise
        except (sqlite3.Error, ValueError, TypeError) as error:
            raise UsageError(f"{self.catalogue} cannot be used: {error}.") from None


def _format(database: sqlite3.Connection) -> object:
    return database.execute("SELECT format FROM about").fetchone()[0]


def _numbers(entry: Entry) -> tuple[object, ...]:
    details = map(hashed, (entry.camera, entry.track, entry.name))
    return hashed(entry.path), hashed(entry.digest), entry.modality == "infrared", *details, entry.time
