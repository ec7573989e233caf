"""From query vectors to answers: which images are searched, and which matches pass the threshold."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import Tensor

from reidkit.data import MODALITIES, Modality
from reidkit.data.inputs import named_modality
from reidkit.errors import UsageError
from reidkit.search.answers import Answer, mark_file, match_of, reranked
from reidkit.search.calibration import Calibration
from reidkit.search.gallery import Gallery
from reidkit.search.selection import Filter
from reidkit.search.store import Store
from reidkit.utils.arrays import unit_rows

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
            stated_modality(self.within)


class Answerer:
    def __init__(self, store: Store, gallery: Gallery) -> None:
        self._store, self._gallery = store, gallery
        self._warned: set[str] = set()

    def __call__(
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

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


_calibration = lru_cache(8)(Calibration.model_validate_json)


def stated_modality(word: str) -> Modality:
    if (modality := named_modality(word)) is None:
        raise UsageError("Only images can tell their modality. Say visible or infrared in place of auto.")
    return modality


def _searched(
    masks: dict[Modality, np.ndarray], query: Modality | None, within: str | None
) -> dict[Modality, np.ndarray]:
    """Images of the query's own modality score higher whoever they show, and would crowd out the others."""
    if within is None and query is not None:
        return {name: mask for name, mask in masks.items() if name != query} or masks
    chosen = MODALITIES if within in (None, "any") else [stated_modality(str(within))]
    return {name: mask for name, mask in masks.items() if name in chosen}
