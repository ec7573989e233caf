"""A gallery on disk, with the model that embedded it."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from reidkit.data.inputs import Boxes, Channels, Images
from reidkit.data.times import Time
from reidkit.data.walking import Place
from reidkit.errors import UsageError, suggest
from reidkit.inference import Model, model_file
from reidkit.registry import Registry
from reidkit.search.answering import EVERYTHING, Answerer, Options, stated_modality
from reidkit.search.answers import Answer, Match, mark_file, match_of
from reidkit.search.calibration import Calibration, Evidence, calibrated, manifest_evidence
from reidkit.search.codes import Codes, is_coded
from reidkit.search.finding import has_gone, rows_at, same_picture
from reidkit.search.gallery import Gallery
from reidkit.search.items import Item, Modalities, as_items, details, manifest_items, tracks_of
from reidkit.search.selection import Filter, Moment, Names
from reidkit.search.store import Entry, Store
from reidkit.utils.arrays import Array, row_blocks, unit_rows
from reidkit.utils.device import Runtime
from reidkit.utils.extras import import_faiss
from reidkit.utils.files import file_digest

Backend = Literal["exact", "faiss"]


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
        self._answer = Answerer(self._store, self._gallery)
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
        words = (
            [stated_modality(modality)] * len(paths)
            if isinstance(modality, str)
            else list(map(stated_modality, modality))
        )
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
                rows = sorted(rows_at(catalogue, places))
                rows = np.intersect1d(rows, catalogue.rows("images", condition, *values)).tolist() if where else rows
            if missing:
                rows = [row for row, entry in catalogue.at_rows(rows).items() if has_gone(entry)]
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
            answers.update(zip(own, self._answer(means[own], labels, pooled, word, chosen), strict=True))
        return [answers[place] for place in range(len(tracks))]

    def search_track(
        self, track: str | int, *, camera: str | int | None = None, modality: str | None = None, **options: Any
    ) -> Answer:
        """Return the best matches of a track that the index holds, other than itself."""
        chosen, (condition, _) = Options(**options), Filter(camera=camera, track=track).sql(None)
        with self._store.reading() as catalogue:
            found = catalogue.entries(f"{condition} ORDER BY record")
            own = {row: each for row, each in found if modality is None or each.modality == stated_modality(modality)}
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
        label = next(intact, f"track {track}")
        return self._answer(mean, [label], [len(own) > 1], first.modality, chosen, list(own))[0]

    def search_vectors(self, vectors: Array, *, modality: str | None = None, **options: Any) -> list[list[Match]]:
        """Return each row's best matches. Without their `modality`, the whole gallery is searched, uncalibrated."""
        chosen, queries = Options(**options), self._fitting(vectors)
        word = None if modality is None else stated_modality(modality)
        answers = self._answer(queries, [""] * len(queries), [False] * len(queries), word, chosen)
        return [answer["matches"] for answer in answers]

    def _add(self, named: list[tuple[str, Item]]) -> int:
        entries: list[Entry] = []
        vectors, fresh, moved = np.empty((len(named), self._store.about().width), "<f4"), {}, set[int]()
        wanted = [
            _entry(path, item, file_digest(item.image) if isinstance(item.image, Path) else "") for path, item in named
        ]
        with self._store.reading() as catalogue:
            stored = self._store.vectors(catalogue.about) if catalogue.about.rows else vectors[:0]
            for entry, (_, item) in zip(wanted, named, strict=True):
                if (earlier := same_picture(catalogue, entry, moved)) is None:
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


def _entry(path: str, item: Item, digest: str = "") -> Entry:
    return Entry(path, item.modality, digest, item.camera, item.track, item.name, item.time and item.time.seconds)
