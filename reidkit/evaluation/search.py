"""One mode of a protocol: which images are searched for in which."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from reidkit.data import Dataset, Record
from reidkit.errors import UsageError
from reidkit.evaluation.intervals import identity_interval
from reidkit.evaluation.metrics import PROTOCOLS, Scores, Tags, score_galleries
from reidkit.evaluation.open_set import FALSE_ALARMS
from reidkit.evaluation.reranking import rerank
from reidkit.utils.arrays import as_tensor, query_and_gallery

RANKS = (1, 5, 10, 20)

FeaturesOf = Callable[[Sequence[Record]], Tensor]


@dataclass(frozen=True)
class Search:
    """One search mode of a benchmark: its queries, a gallery for each trial, and the protocol that scores them."""

    mode: str
    protocol: str
    """The rules that `evaluate` applies."""
    queries: Sequence[Record]
    galleries: Sequence[Sequence[Record]]
    """One for each trial."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else defines the figure. It is copied into the result."""

    def __post_init__(self) -> None:
        if not (self.queries and all(self.galleries)):
            raise UsageError(f"The test split has no images for the search '{self.mode}'. Check evaluation.name.")

    def score(self, features_of: FeaturesOf, reranked: bool = False) -> dict[str, Any]:
        """The entry of results.json: each metric is computed per trial, then averaged."""
        query = features_of(self.queries)
        if reranked:
            trials = [self._score_reranked(query, features_of(gallery), gallery) for gallery in self.galleries]
        else:
            trials = self._score_together(query, features_of)
        cmc, rules = np.mean([trial.cmc for trial in trials], axis=0), PROTOCOLS[self.protocol]
        people, ranks, precisions = map(np.concatenate, zip(*(trial.outcomes for trial in trials), strict=True))
        intervals = {"rank1": identity_interval(ranks == 1, people), "mAP": identity_interval(precisions, people)}
        return {
            "mode": self.mode,
            "trials": len(trials),
            **{f"rank{rank}": float(cmc[rank - 1]) for rank in RANKS},
            "mAP": float(np.mean([trial.mAP for trial in trials])),
            "mINP": float(np.mean([trial.mINP for trial in trials])),
            "intervals": intervals,
            "open_set": {str(rate): float(np.mean([each.open_set[rate] for each in trials])) for rate in FALSE_ALARMS},
            "protocol": self.protocol,
            **self.details,
            "excluded": rules.description,
            "ranks_count": "identities" if rules.identity_cmc else "images",
            "reranked": reranked,
            "queries": trials[0].queries,
            "skipped_queries": trials[0].skipped,
            "gallery_size": len(self.galleries[0]),
            "cmc": cmc.tolist(),
        }

    def _score_together(self, query: Tensor, features_of: FeaturesOf) -> list[Scores]:
        """An image that several trials draw is compared with the queries once."""
        pool = list(dict.fromkeys(chain(*self.galleries)))
        (rows, columns), places = query_and_gallery(query, features_of(pool)), dict(zip(pool, count()))
        galleries = [torch.tensor([places[each] for each in gallery], device=rows.device) for gallery in self.galleries]
        tags = Tags.of(self.queries, rows.device), Tags.of(pool, rows.device)
        return score_galleries(rows, columns, *tags, galleries, self.protocol)

    def _score_reranked(self, query: Tensor, features: Tensor, gallery: Sequence[Record]) -> Scores:
        distance = as_tensor(rerank(query, features))
        tags = Tags.of(self.queries, distance.device), Tags.of(gallery, distance.device)
        return score_galleries(distance, None, *tags, [slice(None)], self.protocol)[0]


class Evaluator(Protocol):
    def __call__(self, dataset: Dataset) -> Sequence[Search]:
        """Draw the searches. This runs before training, so that a mistake costs nothing."""
