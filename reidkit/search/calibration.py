"""The threshold at which a stranger finds a match in a chosen share of searches.

A stranger raises a false alarm if any image of the gallery passes the threshold, so the threshold must rise with the
gallery. Each curve gives it for every size, from strangers' best cosines among a known number of images.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydantic
import torch
import torch.nn.functional as F

from reidkit.data import MODALITIES, Modality
from reidkit.data.csv_files import read_rows
from reidkit.errors import UsageError
from reidkit.inference import Model
from reidkit.search.items import Item, tracks_of
from reidkit.utils.arrays import row_blocks
from reidkit.utils.files import file_digest

ALARMS = 3
"""The evidence must be expected to hold this many false alarms. With fewer, their rate is a guess."""
PEOPLE = 10
MOST_QUERIES, MOST_RANKS = 4096, 256
UNSEEN = "Training pushes people apart, so the threshold would be too low for new ones."


class Curve(pydantic.BaseModel):
    query: Modality
    gallery: Modality
    pooled: bool
    """Whether it is for whole tracks, whose cosines with strangers are higher than one image's."""
    sizes: list[pydantic.PositiveFloat] = pydantic.Field(min_length=1)
    """They ascend to the largest gallery that the evidence can vouch for."""
    thresholds: list[float]
    slope: float
    """Beyond that, the threshold rises by this much for each factor of e."""

    def at(self, size: int) -> float:
        beyond = max(0.0, math.log(size / self.sizes[-1]))
        return min(1.0, float(np.interp(math.log(size), np.log(self.sizes), self.thresholds)) + self.slope * beyond)


class Calibration(pydantic.BaseModel):
    rate: float
    curves: list[Curve]

    def curve(self, query: Modality, gallery: Modality, pooled: bool) -> Curve | None:
        """A track falls back on the curve for single images."""
        fitting = [each for each in self.curves if (each.query, each.gallery) == (query, gallery)]
        return max((each for each in fitting if each.pooled <= pooled), key=lambda each: each.pooled, default=None)


class Evidence(NamedTuple):
    query: Modality
    gallery: Modality
    pooled: bool
    cosines: np.ndarray
    """Each query's best cosines with other people, from the highest down: (queries, ranks)."""
    among: float
    """The number of other people's images that a query was compared with."""
    sightings: int
    """The number of queries that are independent. A track's images count once."""

    def share(self, rate: float, size: float) -> float:
        """The rate of false alarms here that makes `rate` in a gallery of this size.

        A larger gallery is several like this one. Taking them as independent can only overstate the false alarms.
        """
        return 1 - (1 - rate) ** min(1.0, self.among / size)

    def needs(self, rate: float, size: float) -> int:
        return math.ceil(ALARMS / self.share(rate, size) - 1e-6)

    def thresholds(self, rate: float, sizes: Sequence[float]) -> list[float]:
        """A smaller gallery is a random part of this one, whose best image is the first rank that it holds."""
        order, (queries, ranks), found = np.argsort(-self.cosines, axis=None), self.cosines.shape, []
        columns = order % ranks
        for size in sizes:
            kept = min(1.0, size / self.among)
            reached = (1 - kept) ** np.arange(ranks)
            chances = np.append(reached[:-1] * kept, reached[-1])
            # One more query than there is, as in conformal prediction: the next stranger may be the likest yet.
            alarms = (1 + np.cumsum(chances[columns])) / (queries + 1)
            first_too_many = min(int(np.searchsorted(alarms, self.share(rate, size), "right")), len(order) - 1)
            found.append(float(self.cosines.flat[order[first_too_many]]) + 1e-6)
        return found

    def curve(self, rate: float) -> Curve:
        largest = self.among * max(1.0, math.log1p(-rate) / math.log1p(-ALARMS / self.sightings))
        sizes = np.unique([*np.geomspace(1, largest, 16), self.among]).tolist()
        # An exponential tail, fitted to the likest strangers. That of cosines, which are bounded, falls faster.
        best = np.sort(self.cosines[:, 0])[::-1][: 1 + max(ALARMS, len(self.cosines) // 4)]
        return Curve(
            query=self.query,
            gallery=self.gallery,
            pooled=self.pooled,
            sizes=sizes,
            thresholds=self.thresholds(rate, sizes),
            slope=float(np.mean(best[:-1] - best[-1])),
        )


def calibrated(evidence: Sequence[Evidence], rate: float, sizes: Mapping[str, int], unit: str) -> Calibration:
    """Return a curve for each kind of search that has enough evidence, at the gallery's present `sizes`.

    Searches of one image across the modalities must have enough. `unit` names a sighting, for the refusal.
    """
    if not 0 < rate < 1:
        raise UsageError(f"The rate of false alarms is between 0 and 1, such as 0.1 for 10%, not {rate}.")
    useful = [each for each in evidence if sizes[each.gallery]]
    if not useful:
        raise UsageError("The evidence has no pair of different people that ends in a modality which the index holds.")
    crossing = any(each.query != each.gallery for each in useful)
    curves = []
    for each in evidence:
        size = max(1, sizes[each.gallery])
        if each.sightings >= (needed := each.needs(rate, size)):
            curves.append(each.curve(rate))
        elif sizes[each.gallery] and not each.pooled and (each.query != each.gallery) == crossing:
            least = 1 - max(0.0, 1 - ALARMS / each.sightings) ** max(1.0, size / each.among)
            other = f", or ask for a rate of {math.ceil(1000 * least - 1e-6) / 1000:g} or more" if least < 0.9 else ""
            raise UsageError(
                f"A rate of {rate:g} among {size:,} {each.gallery} images needs {needed:,} {each.query} {unit}, and "
                f"there are {each.sightings:,}. Add more{other}."
            )
    return Calibration(rate=rate, curves=curves)


def manifest_evidence(items: Sequence[Item], model: Model) -> list[Evidence]:
    """Search for each named person among the images of all the others. People of the training set are left out."""
    named = [item for item in items if item.name is not None]
    trained = _trained_on(model, [Path(item.label()) for item in named])
    seen = {item.name for item in named if item.image in trained}
    named = [item for item in named if item.name not in seen]
    names, people = np.unique([str(item.name) for item in named], return_inverse=True)
    if len(names) < PEOPLE:
        raise UsageError(
            f"Calibration needs the identities of {PEOPLE} people or more, and the manifest has {len(names)}."
            + (f" Another {len(seen)} do not count, since the model trained on them. {UNSEEN}" if seen else "")
        )
    vectors = model.embed([item.image for item in named], modality=[item.modality for item in named])
    return evidence_of(named, vectors, torch.from_numpy(people))


def evidence_of(items: list[Item], vectors: torch.Tensor, people: torch.Tensor) -> list[Evidence]:
    found, tracks = [], tracks_of(items)
    for query, gallery, pooled in product(MODALITIES, MODALITIES, (False, True)):
        columns = [place for place, item in enumerate(items) if item.modality == gallery]
        sightings = [track for track in tracks if items[track[0]].modality == query and len(track) > pooled]
        groups = sightings if pooled else [[place] for track in sightings for place in track]
        groups, others, theirs = groups[:: 1 + len(groups) // MOST_QUERIES], vectors[columns], people[columns]
        if not groups or len(theirs.unique()) < 2:
            continue
        queries = F.normalize(torch.stack([vectors[group].mean(dim=0) for group in groups]))
        owners, best, among = people[[group[0] for group in groups]], [], 0
        for block in row_blocks(len(queries), len(columns)):
            own = owners[block, None] == theirs
            best.append((queries[block] @ others.T).masked_fill_(own, -1).topk(min(MOST_RANKS, len(columns))).values)
            among += int((~own).sum())
        count = min(len(sightings), len(groups))
        found.append(Evidence(query, gallery, pooled, torch.cat(best).numpy(), among / len(groups), count))
    return found


def is_answers(path: Path) -> bool:
    try:
        next(read_rows(path, ("first", "second", "answer")), None)
    except UsageError:
        return False
    return True


def answers_evidence(path: Path, root: Path, modalities: Mapping[str, Modality], model: Model) -> list[Evidence]:
    """Take the random images whose best match, among all in `modalities` of the other modality, was someone else.

    Those matches stand for a stranger's best one. Where the best match was right, the best stranger is not known.
    """
    from reidkit.labeling.pair_files import read_pairs  # It brings in SciPy, which a search does not wait for.

    # Another model's best matches are not this one's.
    own_model, rows = f"model-{model.digest}", read_rows(path, ("first", "second", "answer", "sample"))
    drawn = {
        where for where, row in rows if row["sample"].lower() == "random" and row.get("model", own_model) == own_model
    }
    pairs = [pair for pair in read_pairs(path) if pair.answer == "different" and pair.where in drawn]
    if not pairs:
        raise UsageError(
            f"{path} has no answer 'different' in a random sample of the matches of this index's model. "
            "`reidkit review` draws one."
        )
    directions: dict[tuple[Modality, Modality], set[tuple[str, str]]] = {}
    for pair in pairs:
        for image in (pair.first, pair.second):
            if image not in modalities:
                raise UsageError(f"{pair.where}: {image} is not among the images of {root} that are reviewed.")
        directions.setdefault((modalities[pair.first], modalities[pair.second]), set()).add((pair.first, pair.second))
    if _trained_on(model, [root / pair.first for pair in pairs]):
        raise UsageError(
            f"{path} is about images that the model trained on. {UNSEEN} "
            "Review other people's crops: reidkit review RUN data.root=FOLDER."
        )
    found = []
    for (query, gallery), own in directions.items():
        firsts, seconds = ([root / name for name in names] for names in zip(*sorted(own), strict=True))
        cosines = (model.embed(firsts, modality=query) * model.embed(seconds, modality=gallery)).sum(dim=1)
        among = sum(each == gallery for each in modalities.values())
        found.append(Evidence(query, gallery, False, cosines[:, None].numpy(), among, len(own)))
    return found


def _trained_on(model: Model, files: Sequence[Path]) -> set[Path]:
    digests = set(model.trained_on)
    return {file for file in files if file_digest(file) in digests}
