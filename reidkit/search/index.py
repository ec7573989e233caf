"""A gallery on disk, with the model that embedded it."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from reidkit.clustering.neighbours import Backend
from reidkit.data import MODALITIES, Modality
from reidkit.data.inputs import Boxes, Channels, Images, named_modality
from reidkit.data.times import Time
from reidkit.data.walking import Place
from reidkit.errors import UsageError, suggest
from reidkit.inference import Model, model_file
from reidkit.registry import Registry
from reidkit.search.answers import Answer, Match, mark_file, match_of, reranked
from reidkit.search.calibration import Calibration, Evidence, calibrated, manifest_evidence
from reidkit.search.codes import Codes, is_coded
from reidkit.search.gallery import Gallery
from reidkit.search.items import Item, Modalities, as_items, details, manifest_items, tracks_of
from reidkit.search.selection import Filter, Moment, Names
from reidkit.search.store import Catalogue, Entry, Store
from reidkit.utils.arrays import Array, row_blocks, unit_rows
from reidkit.utils.catalogue import hashed
from reidkit.utils.device import Runtime
from reidkit.utils.extras import import_faiss
from reidkit.utils.files import file_digest

logger = logging.getLogger(__name__)

RERANKED = 200
"""How many of a query's best matches are re-ranked, at least."""
QUERIES_AT_ONCE = 256
"""A writer waits for no more than these."""
EVERYTHING = Filter()


@dataclass(frozen=True)
class Options:
    """What every kind of search takes as keywords."""

    top: int = 10
    threshold: float | None = None
    """Matches with a lower cosine are left out. By default it is the calibrated one, and -1 keeps them all."""
    rerank: bool = False
    within: str | None = None
    """The modality to search, or any. By default it is the other one, if an image of that passes the filter."""
    where: Filter = EVERYTHING
    each_image: bool = False
    """List every image. By default, a track appears once, as its best image."""

    def __post_init__(self) -> None:
        if self.top < 1:
            raise UsageError(f"top must be at least 1, not {self.top}.")
        if self.threshold is not None and not -1 <= self.threshold <= 1:
            raise UsageError(f"threshold is a cosine, from -1 to 1, not {self.threshold}.")
        if self.within not in (None, "any"):
            _modality(self.within)


class Index:
    """A gallery that can be searched and changed by several threads, and searched while another process changes it."""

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
        self._gallery, self._opening = Gallery(self._store, self._runtime.device), threading.Lock()
        self._model: Model | None = None
        self._warned: set[str] = set()
        if model is not None:
            file = model_file(Path(model))
            if not (self._store.catalogue.exists() and self._store.model.exists()):
                self._model = Model.open(file, self._runtime, registry)
                self._store.create(file, self._model.digest, self._model.encoder.width)
            if file_digest(file) != self._store.about().model:
                raise UsageError(
                    f"{folder} was made with another model than {model}, and their vectors cannot be compared. "
                    f"Choose another --output, or add to it with its own model, {self._store.model}."
                )
        if self._store.untidy():
            # If this process may not write, or another is writing, the next writer finishes.
            with suppress(UsageError, PermissionError), self._writing():
                pass

    def __len__(self) -> int:
        return self._store.about().images

    @property
    def model(self) -> Model:
        with self._opening:
            if self._model is None:
                model = Model.open(self._store.model, self._runtime, self._registry)
                if model.digest != self._store.about().model:
                    raise UsageError(f"{self._store.model} is not the model that made this index.")
                self._model = model
            return self._model

    def add(
        self,
        images: Images | Iterable[Item],
        *,
        modality: Modalities | None = None,
        channels: Channels = "rgb",
        boxes: Boxes | None = None,
        paths: Sequence[str] | None = None,
        camera: Names | None = None,
        track: Names | None = None,
        name: Names | None = None,
        time: Moment | Iterable[Moment] | None = None,
    ) -> int:
        """Add files, folders, manifests, or whatever `Model.embed` takes. Returns how many were new or had changed.

        `camera`, `track`, `name` and `time` are one value for all, or one for each. `paths` names images in memory.
        A file that has moved keeps its vector and its details. Images are stored some thousands at a time, so the
        same call continues where an interrupted one stopped.
        """
        items = as_items(images, modality, channels, boxes)
        given = details(len(items), camera=camera, track=track, name=name, time=time)
        items = [item._replace(**fields) for item, fields in zip(items, given, strict=True)]
        items = [item._replace(image=item.image.resolve()) if isinstance(item.image, Path) else item for item in items]
        if paths is not None and not len(items) == len(paths) == len(set(paths)):
            raise UsageError(f"{len(items)} images need as many different paths, not {len(set(paths))}.")
        if paths is not None and any(isinstance(item.image, Path) for item in items):
            raise UsageError("paths names images in memory. A file is stored under its own path.")
        named = list(
            dict(zip(map(Item.label, items) if paths is None else map(str, paths), items, strict=True)).items()
        )
        with self._writing():
            self._keep_clock(item.time for item in items)
            return sum(self._add(named[block]) for block in row_blocks(len(named), 4096))

    def add_vectors(self, vectors: Array, paths: Sequence[str], *, modality: Modalities, **known: Any) -> None:
        """Add rows that this index's model has embedded elsewhere. The paths are only names, and need not exist.

        The further keywords are `camera`, `track`, `name` and `time`, as for `add`.
        """
        words = [_modality(modality)] * len(paths) if isinstance(modality, str) else list(map(_modality, modality))
        if not len(vectors) == len(paths) == len(set(paths)):
            raise UsageError(f"{len(vectors)} vectors need as many different paths, not {len(set(paths))}.")
        if len(words) != len(paths):
            raise UsageError(f"There are {len(paths)} vectors and {len(words)} modalities.")
        given = details(len(paths), **known)
        items = [Item(Path(), word, **fields) for word, fields in zip(words, given, strict=True)]
        with self._writing():
            self._keep_clock(item.time for item in items)
            for block in row_blocks(len(paths), self._store.about().width):
                entries = [_entry(str(path), item) for path, item in zip(paths[block], items[block], strict=True)]
                self._store.put(entries, self._fitting(vectors[block]).numpy())

    def remove(
        self, images: Place | Iterable[Place] | None = None, *, where: Filter = EVERYTHING, missing: bool = False
    ) -> int:
        """Erase the images that meet all the conditions from every file of the index. Returns how many there were.

        `images` are stored paths, or folders above them, which need not exist any more. With `missing`, only images
        whose files have gone are erased. The image files themselves are never touched.
        """
        if images is None and not where and not missing:
            raise UsageError("Say what to remove: images, --camera, --track, --name, --before, --after or --missing.")
        if is_coded(self._store.about()):
            import_faiss()
        with self._writing(), self._store.changing() as catalogue:
            condition, values = where.sql(catalogue.about.clock)
            if images is None:
                rows = catalogue.rows("images", condition, *values).tolist()
            else:
                places = [images] if isinstance(images, str | os.PathLike) else list(images)
                rows = sorted(_rows_at(catalogue, places))
                rows = np.intersect1d(rows, catalogue.rows("images", condition, *values)).tolist() if where else rows
            if missing:
                rows = [row for row, entry in catalogue.at_rows(rows).items() if _has_gone(entry)]
                if rows and len(rows) == catalogue.about.images and images is None and not where:
                    raise UsageError(
                        "Every file is missing, as when a disk is not mounted. If they have moved, index their new "
                        "folder. To erase them all, name their old one."
                    )
            if rows:
                catalogue.delete(rows)
        return len(rows)

    def use(self, backend: Backend) -> None:
        """Choose how this index is searched from now on."""
        if backend not in get_args(Backend):
            raise UsageError(f"Unknown backend '{backend}'. {suggest(backend, get_args(Backend))}")
        if backend == "faiss":
            import_faiss()
        with self._writing(), self._store.changing() as catalogue:
            catalogue.set(backend=backend, revision=catalogue.about.revision + (backend != catalogue.about.backend))

    def calibrate(
        self, evidence: Place | Sequence[Evidence], rate: float = 0.1, *, root: Place | None = None
    ) -> Calibration:
        """Set the thresholds at which this share of searches for a stranger find a match, and return them.

        `evidence` is a manifest with identities, whose paths start from `root` or else from its own folder.
        """
        unit = "queries"
        if isinstance(evidence, str | os.PathLike):
            items = manifest_items(Path(evidence), None if root is None else Path(root))
            evidence, unit = manifest_evidence(items, self.model), "tracks or single images with an identity"
        elif evidence:
            unit = "images, drawn at random, whose match was answered 'different'"
        calibration = calibrated(evidence, rate, self.sizes(), unit)
        with self._writing(), self._store.changing() as catalogue:
            catalogue.set(calibration=calibration.model_dump_json())
        return calibration

    def sizes(self) -> dict[str, int]:
        """Return the number of images of each modality."""
        with self._store.reading() as catalogue:
            self._gallery.follow(catalogue)
            return dict(self._gallery.sizes)

    def search(
        self,
        images: Images | Iterable[Item],
        *,
        modality: Modalities | None = None,
        channels: Channels = "rgb",
        boxes: Boxes | None = None,
        as_track: bool = False,
        **options: Any,
    ) -> list[Answer]:
        """Return the best matches of each image, or of each track in a manifest. The keywords are those of `Options`.

        With `as_track` all the images show one person, and the one query is the mean of their vectors.
        """
        chosen, items = Options(**options), as_items(images, modality, channels, boxes)
        if not items:
            return []
        tracks = [list(range(len(items)))] if as_track else tracks_of(items)
        if as_track and len({item.modality for item in items}) > 1:
            raise UsageError("A track's images must be of one modality, and these are of both.")
        vectors = self.model.embed([item.image for item in items], modality=[item.modality for item in items])
        firsts, means = [items[track[0]] for track in tracks], torch.stack([vectors[each].mean(0) for each in tracks])
        answers: dict[int, Answer] = {}
        for word in dict.fromkeys(item.modality for item in firsts):
            own = [place for place, item in enumerate(firsts) if item.modality == word]
            labels, pooled = [firsts[place].label() for place in own], [len(tracks[place]) > 1 for place in own]
            answers.update(zip(own, self._answers(means[own], labels, pooled, word, chosen), strict=True))
        return [answers[place] for place in range(len(tracks))]

    def search_track(
        self, track: str | int, *, camera: str | int | None = None, modality: str | None = None, **options: Any
    ) -> Answer:
        """Return the best matches of a track that the index holds, other than itself."""
        chosen, (condition, _) = Options(**options), Filter(camera=camera, track=track).sql(None)
        with self._store.reading() as catalogue:
            found = catalogue.entries(f"{condition} ORDER BY record")
            own = {row: each for row, each in found if modality is None or each.modality == _modality(modality)}
            if not own:
                raise UsageError(f"The index has no track '{track}'{'' if camera is None else f' of camera {camera}'}.")
            if len(sources := {f"{each.camera} ({each.modality})" for each in own.values()}) > 1:
                raise UsageError(
                    f"Several cameras have a track '{track}': {', '.join(sorted(sources))}. "
                    "Choose one with --track-camera or --modality."
                )
            mean = torch.from_numpy(self._store.vectors(catalogue.about)[list(own)]).mean(dim=0, keepdim=True)
        first = next(iter(own.values()))
        # A page shows the query's file, which must still be this track's.
        intact = (each.path for each in own.values() if "file" not in mark_file(match_of(each, 1, "seconds"), each))
        return self._answers(mean, [next(intact, f"track {track}")], [len(own) > 1], first.modality, chosen, list(own))[
            0
        ]

    def search_vectors(self, vectors: Array, *, modality: str | None = None, **options: Any) -> list[list[Match]]:
        """Return each row's best matches. Without their `modality`, the whole gallery is searched, uncalibrated."""
        chosen, queries = Options(**options), self._fitting(vectors)
        word = None if modality is None else _modality(modality)
        answers = self._answers(queries, [""] * len(queries), [False] * len(queries), word, chosen)
        return [answer["matches"] for answer in answers]

    def _answers(
        self,
        means: Tensor,
        labels: list[str],
        pooled: list[bool],
        modality: Modality | None,
        options: Options,
        excluded: Sequence[int] = (),
    ) -> list[Answer]:
        """`means` are means of unit vectors, all of one modality."""
        answers, gallery, queries = [], self._gallery, unit_rows(means, "vectors")
        for start in range(0, len(queries), QUERIES_AT_ONCE):
            block = queries[start : start + QUERIES_AT_ONCE]
            with self._store.reading() as catalogue:
                gallery.follow(catalogue)
                masks = _searched(gallery.select(options.where), modality, options.within)
                allowed = np.logical_or.reduce([np.zeros(gallery.about.rows, bool), *masks.values()])
                allowed[list(excluded)] = False
                if not allowed.any():
                    self._warn("No image in the index passes the filters.")
                    answers += [Answer(query=label, matches=[]) for label in labels[start : start + len(block)]]
                    continue
                wanted = max(options.top, RERANKED) if options.rerank else options.top
                rankings = gallery.rank(block, wanted, allowed, grouped=not options.each_image)
                for place, (cosines, rows) in enumerate(rankings, start):
                    threshold = options.threshold
                    if threshold is None and modality:
                        threshold = self._threshold(modality, list(masks), pooled[place], float(means[place].norm()))
                    scores = reranked(queries[place], gallery.vectors[rows]) if options.rerank else cosines
                    order = np.argsort(-scores, kind="stable")
                    order = order if threshold in (None, -1) else order[cosines[order].astype(float) >= threshold]
                    entries, matches = catalogue.at_rows(rows[order[: options.top]].tolist()), []
                    for rank in order[: options.top]:
                        if (entry := entries.get(int(rows[rank]))) is None:
                            raise UsageError(f"{self._store.catalogue} is damaged: an image has no record.")
                        matches.append(mark_file(match_of(entry, float(scores[rank]), gallery.about.clock), entry))
                        if options.rerank:
                            matches[-1]["cosine"] = float(cosines[rank])
                    answers.append(Answer(query=labels[place], matches=matches))
                    if threshold is not None:
                        answers[-1]["threshold"] = threshold
        return answers

    def _threshold(self, modality: Modality, searched: list[Modality], pooled: bool, length: float) -> float | None:
        """A filter does not lower it, since the images that are left may be the ones most like the query."""
        if (stored := self._gallery.about.calibration) is None:
            return None
        size, thresholds = sum(self._gallery.sizes[each] for each in searched), []
        for each in searched:
            if (curve := _calibration(stored).curve(modality, each, pooled)) is None:
                self._warn(f"The index is not calibrated for {modality} queries among {each} images, so all match.")
                return None
            if size > curve.sizes[-1]:
                self._warn(
                    "The gallery has outgrown its calibration, so the threshold is extrapolated. Calibrate again."
                )
            # A track's cosine is the mean of its images', which strays less than one of them, over the mean's length.
            thresholds.append(curve.at(size) if curve.pooled == pooled else min(1.0, max(0.0, curve.at(size)) / length))
        return max(thresholds)

    def _add(self, named: list[tuple[str, Item]]) -> int:
        entries: list[Entry] = []
        vectors, fresh, moved = np.empty((len(named), self._store.about().width), "<f4"), {}, set[int]()
        wanted = [
            _entry(path, item, file_digest(item.image) if isinstance(item.image, Path) else "") for path, item in named
        ]
        with self._store.reading() as catalogue:
            stored = self._store.vectors(catalogue.about) if catalogue.about.rows else vectors[:0]
            for entry, (_, item) in zip(wanted, named, strict=True):
                if (earlier := _same_picture(catalogue, entry, moved)) is None:
                    fresh[len(entries)] = item
                else:
                    row, old = earlier
                    entry = Entry(*(was if now is None else now for now, was in zip(entry, old, strict=True)))  # type: ignore[arg-type]
                    if entry == old:
                        continue
                    vectors[len(entries)] = stored[row]
                    moved.add(row)
                entries.append(entry)
        if fresh:
            images, words = [item.image for item in fresh.values()], [item.modality for item in fresh.values()]
            vectors[list(fresh)] = self.model.embed(images, modality=words).numpy()
        if entries:
            self._store.put(entries, vectors[: len(entries)], moved)
        return len(entries)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Whatever the block, or an interrupted writer before it, took out of the catalogue is then erased."""
        store = self._store
        with store.writing():
            yield
            store.erase_vectors()
            # The writer's lock keeps the catalogue still, and this process's readers need not wait for the codes.
            with Store(store.folder).reading() as catalogue:
                if is_coded(about := catalogue.about):
                    vectors = store.vectors(about)
                    codes = Codes(store.codes, about, vectors)
                    if codes.revision != about.revision:
                        codes.follow(catalogue, vectors, refit=True)
                        codes.save()
                else:
                    store.codes.unlink(missing_ok=True)
            store.finish_erasing()

    def _keep_clock(self, times: Iterable[Time | None]) -> None:
        if clocks := {time.clock: time for time in times if time}:
            with self._store.changing() as catalogue:
                timed = len(catalogue.rows("images", "time IS NOT NULL LIMIT 1"))
                clock = catalogue.about.clock if timed else next(iter(clocks))
                for time in clocks.values():
                    time.on(clock, "A new image's time")
                catalogue.set(clock=clock)

    def _fitting(self, vectors: Array) -> Tensor:
        rows, width = unit_rows(vectors, "vectors").float().cpu(), self._store.about().width
        if rows.shape[1] != width:
            raise UsageError(f"This index holds vectors of width {width}, not {rows.shape[1]}.")
        return rows

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


_calibration = lru_cache(8)(Calibration.model_validate_json)


def _modality(word: str) -> Modality:
    if (modality := named_modality(word)) is None:
        raise UsageError("Only images can tell their modality. Say visible or infrared in place of auto.")
    return modality


def _entry(path: str, item: Item, digest: str = "") -> Entry:
    return Entry(path, item.modality, digest, item.camera, item.track, item.name, item.time and item.time.seconds)


def _searched(
    masks: dict[Modality, np.ndarray], query: Modality | None, within: str | None
) -> dict[Modality, np.ndarray]:
    """Images of the query's own modality score higher whoever they show, and would crowd out the others."""
    if within is None and query is not None:
        return {name: mask for name, mask in masks.items() if name != query} or masks
    chosen = MODALITIES if within in (None, "any") else [_modality(str(within))]
    return {name: mask for name, mask in masks.items() if name in chosen}


def _has_gone(entry: Entry) -> bool:
    """A file that may not be looked at raises an error, and does not count as gone."""
    return bool(entry.digest) and not Path(entry.path).exists()


def _same_picture(catalogue: Catalogue, entry: Entry, taken: set[int]) -> tuple[int, Entry] | None:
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
    return next(((row, old) for row, old in twins if row not in taken and _has_gone(old)), None)


def _rows_at(catalogue: Catalogue, places: Sequence[Place]) -> set[int]:
    """A place that is no stored path is taken for a folder, which costs one pass over the records."""
    rows, folders = set(), []
    for place in (os.fspath(each) for each in places):
        if not place:
            raise UsageError("An empty path names no image.")
        if found := catalogue.at_path(place) or catalogue.at_path(str(Path(place).resolve())):
            rows.add(found[0])
        elif Path(place).suffix.lower() == ".csv":
            rows |= _rows_at(catalogue, [item.label() for item in manifest_items(Path(place))])
        elif Path(place).is_file():  # It may have moved since it was added.
            twins = catalogue.entries("digest = ?", hashed(file_digest(Path(place))))
            rows.update(row for row, entry in twins if _has_gone(entry))
        else:
            folders.append(str(Path(place).resolve()).rstrip(os.sep) + os.sep)
    if starts := tuple(folders):
        rows.update(row for row, entry in catalogue.entries("1") if entry.path.startswith(starts))
    return rows
