"""The file of faiss's codes. It follows the catalogue, and is made from the vectors whenever it is absent."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from reidkit.errors import UsageError
from reidkit.search.backends import TRAINING_ROWS, FaissSearch
from reidkit.search.store import About, Catalogue
from reidkit.utils.extras import import_faiss
from reidkit.utils.files import replacing

MARK, TRAILER = b"reidkit2", struct.Struct("<8s3q")
"""After faiss's own bytes come the revision, the rows when the codes were fitted, and the rows coded since."""


def is_coded(about: About) -> bool:
    # Fewer rows could not train the codes, and are searched exactly in no more time.
    return about.backend == "faiss" and about.images >= TRAINING_ROWS


class Codes:
    def __init__(self, path: Path, about: About, vectors: np.ndarray) -> None:
        self.path, self.revision, self.fitted, self.added = path, 0, 0, 0
        self.search = FaissSearch(vectors, index=self._read(about)) if path.exists() else None

    @property
    def outgrown(self) -> bool:
        return self.added > self.fitted

    def follow(self, catalogue: Catalogue, vectors: np.ndarray, *, refit: bool = False) -> FaissSearch:
        """Catch up with the catalogue. With `refit`, start afresh once most codes are newer than their fit."""
        changed, freed = (catalogue.rows(table, "revision > ?", self.revision) for table in ("images", "free"))
        if self.revision == 0 and self.search:  # The first format coded the first rows, and had no trailer.
            changed = np.union1d(changed, catalogue.rows("images", "row >= ?", self.fitted))
        self.revision, self.added = catalogue.about.revision, self.added + len(changed)
        if self.search is None or (refit and len(changed) and self.outgrown):
            self.search = FaissSearch(vectors, rows=catalogue.rows("images", "1 ORDER BY row"))
            self.fitted, self.added = catalogue.about.images, 0
        else:
            self.search.update(vectors, changed, freed)
        return self.search

    def save(self) -> None:
        assert self.search is not None
        with replacing(self.path) as scratch, scratch.open("wb") as file:
            faiss = import_faiss()
            faiss.write_index(self.search.index, faiss.PyCallbackIOWriter(file.write))
            file.write(TRAILER.pack(MARK, self.revision, self.fitted, self.added))

    def _read(self, about: About) -> Any:
        faiss = import_faiss()
        try:
            with self.path.open("rb") as file:
                index = faiss.read_index(faiss.PyCallbackIOReader(file.read, 2**22))
                trailer = file.read() or TRAILER.pack(MARK, 0, index.ntotal, 0)
            mark, self.revision, self.fitted, self.added = TRAILER.unpack(trailer)
            if (
                mark == MARK
                and index.d == about.width
                and index.ntotal <= about.rows
                and self.revision <= about.revision
            ):
                return index
        except (RuntimeError, struct.error):
            pass
        raise UsageError(f"{self.path} is damaged. Delete it, and index any image again to rebuild it.")
