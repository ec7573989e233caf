"""A gallery on disk, with the model that embedded it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NotRequired, TypedDict, get_args

import numpy as np
import torch
from torch import Tensor

from reidkit.clustering.neighbours import Backend
from reidkit.data import Modality, find_images
from reidkit.data.records import check_modality
from reidkit.data.walking import Place
from reidkit.errors import UsageError, suggest
from reidkit.evaluation import rerank as reranked_distances
from reidkit.inference import Model, model_file
from reidkit.registry import Registry
from reidkit.search.backends import TRAINING_ROWS, ExactSearch, FaissSearch
from reidkit.search.store import About, Entry, Store
from reidkit.utils.arrays import Array, row_blocks, unit_rows
from reidkit.utils.device import Runtime
from reidkit.utils.extras import import_faiss
from reidkit.utils.files import file_digest, remove_partial

RERANKED = 200
"""How many of a query's best matches are re-ranked, at least."""


class Match(TypedDict):
    path: str
    score: float
    """The cosine or, after re-ranking, one minus the re-ranked distance."""
    cosine: NotRequired[float]
    """Only after re-ranking."""


class Answer(TypedDict):
    query: str
    matches: list[Match]


class Index:
    def __init__(
        self,
        folder: Place,
        model: Place | None = None,
        *,
        device: str = "auto",
        precision: str = "auto",
        registry: Registry | None = None,
    ) -> None:
        """Open an index. Given a run or a model file, create it if need be, and refuse one made by another model."""
        self._store, self._runtime, self._registry = Store(Path(folder)), Runtime.select(device, precision), registry
        self._searcher: tuple[About, np.ndarray, ExactSearch | FaissSearch] | None = None
        if model is not None:
            file = model_file(Path(model))
            if not self._store.catalogue.exists():
                self.model = Model.open(file, self._runtime, registry)
                self._store.create(file, self.model.digest, self.model.encoder.width)
            elif file_digest(file) != self._store.about().model:
                raise UsageError(
                    f"{folder} was made with another model than {model}, and their vectors cannot be compared. "
                    f"Choose another --output, or add to it with its own model, {self._store.model}."
                )
        self._store.about()

    def __len__(self) -> int:
        return self._store.about().images

    @cached_property
    def model(self) -> Model:
        model = Model.open(self._store.model, self._runtime, self._registry)
        if model.digest != self._store.about().model:
            raise UsageError(f"{self._store.model} is not the model that made this index.")
        return model

    def add(self, images: Place | Iterable[Place], *, modality: Modality) -> int:
        """Add files, and the images under folders. Returns how many were new or had changed.

        They are stored some thousands at a time, so the same call continues where an interrupted one stopped.
        """
        check_modality(modality)
        paths = dict.fromkeys(path.resolve() for path in find_images(images))
        with self._store.writing():
            entries = self._store.lacking(Entry(str(path), modality, file_digest(path)) for path in paths)
            for block in row_blocks(len(entries), 4096):
                vectors = self.model.embed([entry.path for entry in entries[block]], modality=modality)
                self._store.append(entries[block], vectors.numpy())
            self._write_codes()
        return len(entries)

    def add_vectors(self, vectors: Array, paths: Sequence[str], *, modality: Modality) -> None:
        """Add rows that this index's model has embedded elsewhere. The paths are only names, and need not exist."""
        check_modality(modality)
        if not len(vectors) == len(paths) == len(set(paths)):
            raise UsageError(f"{len(vectors)} vectors need as many different paths, not {len(set(paths))}.")
        with self._store.writing():
            for block in row_blocks(len(paths), self._store.about().width):
                entries = [Entry(str(path), modality, "") for path in paths[block]]
                self._store.append(entries, self._fitting(vectors[block]).numpy())
            self._write_codes()

    def use(self, backend: Backend) -> None:
        """Choose how this index is searched from now on."""
        if backend not in get_args(Backend):
            raise UsageError(f"Unknown backend '{backend}'. {suggest(backend, get_args(Backend))}")
        if backend == "faiss":
            import_faiss()
        with self._store.writing():
            self._store.set_backend(backend)
            self._write_codes()

    def search(
        self,
        images: Place | Iterable[Place],
        *,
        modality: Modality,
        top: int = 10,
        threshold: float | None = None,
        rerank: bool = False,
    ) -> list[Answer]:
        """Each image's best matches. Those whose cosine is below `threshold` are left out, which may leave none."""
        _check_limits(top, threshold)
        paths = find_images(images)
        queries = self.model.embed(paths, modality=modality)
        found = self.search_vectors(queries, top=top, threshold=threshold, rerank=rerank) if paths else []
        return [Answer(query=str(path), matches=matches) for path, matches in zip(paths, found, strict=True)]

    def search_vectors(
        self, vectors: Array, *, top: int = 10, threshold: float | None = None, rerank: bool = False
    ) -> list[list[Match]]:
        _check_limits(top, threshold)
        (about, stored, searcher), queries = self._current(), self._fitting(vectors)
        wanted, answers = max(top, RERANKED) if rerank else top, []
        k = min(about.rows, wanted + max(0, about.rows - about.images))
        for block in row_blocks(len(queries), 16 * k):
            scores, rows = searcher(queries[block], k)
            entries = self._store.at_rows(rows.unique().tolist())
            for query, cosines, candidates in zip(queries[block], scores.tolist(), rows.tolist(), strict=True):
                live = [(row, cosine) for row, cosine in zip(candidates, cosines, strict=True) if row in entries]
                matches = [Match(path=entries[row].path, score=cosine) for row, cosine in live[:wanted]]
                if rerank:
                    matches = _reranked(matches, query, stored[[row for row, _ in live[:wanted]]])
                if threshold is not None:
                    matches = [match for match in matches if match.get("cosine", match["score"]) >= threshold]
                answers.append(matches[:top])
        return answers

    def _current(self) -> tuple[About, np.ndarray, ExactSearch | FaissSearch]:
        about = self._store.about()
        if not (about.images and about.rows):
            raise UsageError(f"{self._store.folder} holds no images yet.")
        if self._searcher is None or self._searcher[0] != about:
            self._searcher, vectors, device = None, self._store.vectors(about), self._runtime.device
            coded = _is_coded(about)
            searcher = FaissSearch(vectors, device, self._store.codes) if coded else ExactSearch(vectors, device)
            self._searcher = about, vectors, searcher
        return self._searcher

    def _write_codes(self) -> None:
        """After the catalogue has committed, so that the codes never run ahead of it."""
        if _is_coded(about := self._store.about()):
            remove_partial(self._store.folder)
            FaissSearch(self._store.vectors(about), codes=self._store.codes).save(self._store.codes)

    def _fitting(self, vectors: Array) -> Tensor:
        rows, width = unit_rows(vectors, "vectors").float().cpu(), self._store.about().width
        if rows.shape[1] != width:
            raise UsageError(f"This index holds vectors of width {width}, not {rows.shape[1]}.")
        return rows


def _is_coded(about: About) -> bool:
    # Fewer rows could not train the codes, and are searched exactly in no more time.
    return about.backend == "faiss" and about.rows >= TRAINING_ROWS


def _check_limits(top: int, threshold: float | None) -> None:
    if top < 1:
        raise UsageError(f"top must be at least 1, not {top}.")
    if threshold is not None and not -1 <= threshold <= 1:
        raise UsageError(f"threshold is a cosine, from -1 to 1, not {threshold}.")


def _reranked(matches: list[Match], query: Tensor, vectors: np.ndarray) -> list[Match]:
    """Each query is re-ranked alone, so that its answer does not depend on what else was asked."""
    distances = reranked_distances(query[None], torch.from_numpy(vectors))[0].tolist()
    rescored = [
        Match(path=match["path"], score=1 - distance, cosine=match["score"])
        for match, distance in zip(matches, distances, strict=True)
    ]
    return sorted(rescored, key=lambda match: -match["score"])
