"""An index as a reader holds it in memory. It follows the catalogue by reading only the rows that have changed."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from reidkit.data import Modality
from reidkit.errors import UsageError
from reidkit.search.backends import ExactSearch, FaissSearch, ScreenedSearch, faiss_runs_on, rescored
from reidkit.search.codes import Codes, is_coded
from reidkit.search.selection import Filter
from reidkit.search.store import About, Catalogue, Store
from reidkit.utils.arrays import row_blocks

COLUMNS = np.dtype(
    [("row", "i8"), ("infrared", "?"), ("camera", "i8"), ("track", "i8"), ("name", "i8"), ("time", "f8")]
)
SCREENED_FROM = 2**22
"""The number of values from which a scan in float32 is worth avoiding."""
FEW_QUERIES, TRACK_LENGTH = 2, 16

Ranking = tuple[np.ndarray, np.ndarray]
"""Cosines from the best down, and their rows."""


class Gallery:
    about: About

    def __init__(self, store: Store, device: torch.device) -> None:
        self._store, self._device, self._revision, self._scans = store, device, -1, 0
        self._columns = {name: np.zeros(0, COLUMNS[name]) for name in COLUMNS.names or () if name != "row"}
        self._live = np.zeros(0, bool)
        self._codes: Codes | None = None
        self._screen: ScreenedSearch | None = None
        self._searcher: ExactSearch | FaissSearch | None = None

    def follow(self, catalogue: Catalogue) -> None:
        """Catch up. Every other method is called inside the same transaction."""
        self.about = about = catalogue.about
        if not (about.images and about.rows):
            raise UsageError(f"{self._store.folder} holds no images yet.")
        if about.revision == self._revision:
            return
        if about.revision < self._revision or about.rows < len(self._live):
            raise UsageError(f"{self._store.folder} has been replaced by another index. Open it again.")
        self.vectors, self._searcher = np.asarray(self._store.vectors(about)), None
        # Reading a whole table is quicker without its index.
        query = f"SELECT {', '.join(COLUMNS.names or ())} FROM images WHERE {'+' * (self._revision < 0)}revision > ?"
        changed = np.fromiter(catalogue.execute(query, (self._revision,)), COLUMNS)
        freed, rows = catalogue.rows("free", "revision > ?", self._revision), changed["row"].copy()
        if not all(0 <= each.min() <= each.max() < about.rows for each in (rows, freed) if len(each)):
            raise UsageError(f"{self._store.catalogue} is damaged: it names rows that do not exist.")
        self._live = np.pad(self._live, (0, about.rows - len(self._live)))
        self._live[freed], self._live[rows] = False, True
        for name, column in self._columns.items():
            self._columns[name] = np.pad(column, (0, about.rows - len(column)))
            self._columns[name][rows] = changed[name]
        infrared = self._columns["infrared"]
        self._of = {"visible": self._live & ~infrared, "infrared": self._live & infrared}
        self.sizes = {name: int(np.count_nonzero(mask)) for name, mask in self._of.items()}
        self._tracked = bool(self._columns["track"].any())
        if is_coded(about) and not faiss_runs_on(self._device):
            # Once these codes are outgrown, the writer has fitted better ones.
            if self._codes is None or self._codes.outgrown:
                self._codes = Codes(self._store.codes, about, self.vectors)
            self._searcher, self._screen = self._codes.follow(catalogue, self.vectors), None
        else:
            self._codes = None
            if self._screen:
                self._screen.update(self.vectors, rows)
        self._revision = about.revision

    def select(self, where: Filter) -> dict[Modality, np.ndarray]:
        """Return a mask over the rows for each modality that has an image which passes the filter."""
        masks = [np.isin(self._columns[column], np.array(keys, np.int64)) for column, keys in where.names().items()]
        if period := where.period(self.about.clock):
            masks += [self._columns["time"] >= period[0], self._columns["time"] < period[1]]
        chosen: dict = {name: np.logical_and.reduce([mask, *masks]) for name, mask in self._of.items()}
        return {name: mask for name, mask in chosen.items() if mask.any()}

    def rank(self, queries: Tensor, top: int, allowed: np.ndarray, grouped: bool) -> list[Ranking]:
        """Return each query's best allowed rows. If `grouped`, a track is represented by its best image alone."""
        count, grouped = int(np.count_nonzero(allowed)), grouped and self._tracked
        rankings: dict[int, Ranking] = {}
        k, waiting = top * TRACK_LENGTH if grouped else top, list(range(len(queries)))
        while waiting:
            found = self._best(queries[waiting], min(k, count), allowed, count, max(10 * top, 2 * k))
            for query, (cosines, rows) in zip(waiting, found, strict=True):
                kept = self._leaders(rows, top) if grouped else slice(top)
                if len(rows[kept]) == top or k >= count:
                    rankings[query] = cosines[kept], rows[kept]
            k, waiting = 8 * k, [query for query in waiting if query not in rankings]
        return [rankings[query] for query in range(len(queries))]

    def _leaders(self, rows: np.ndarray, top: int) -> np.ndarray:
        keys = zip(*(self._columns[name][rows].tolist() for name in ("track", "camera", "infrared")), strict=True)
        firsts: dict[object, int] = {}
        for place, key in enumerate(keys):
            firsts.setdefault(key if key[0] else place, place)
            if len(firsts) == top:
                break
        return np.array(list(firsts.values()))

    def _best(self, queries: Tensor, k: int, allowed: np.ndarray, count: int, shortlist: int) -> list[Ranking]:
        self._scans += 1
        # Picking a row out costs as much as scanning several, and far more than scanning their codes.
        if count * (64 if self._codes else 12) <= self.about.rows:
            rows = np.flatnonzero(allowed)
            return [rescored(self.vectors, query, rows, k) for query in queries.numpy()]
        search, mask = self._scanner(len(queries), shortlist), None if count == self.about.rows else allowed
        found: list[Ranking] = []
        for block in row_blocks(len(queries), 16 * k):
            cosines, best = search(queries[block], k, mask)
            found += zip(cosines.numpy(), best.numpy(), strict=True)
        return found

    def _scanner(self, queries: int, shortlist: int) -> Callable[..., tuple[Tensor, Tensor]]:
        if self._searcher is None:
            self._searcher = (FaissSearch if is_coded(self.about) else ExactSearch)(self.vectors, self._device)
        if isinstance(faiss := self._searcher, FaissSearch):
            return lambda *arguments: faiss(*arguments, shortlist=shortlist)  # type: ignore[misc]
        # The copy costs several scans, so a command that searches once does without it.
        repeated = self._scans > 2 and self.vectors.size >= SCREENED_FROM
        if repeated and queries <= FEW_QUERIES and self._device.type == "cpu":
            self._screen = self._screen or ScreenedSearch(self.vectors)
            return self._screen
        return self._searcher
