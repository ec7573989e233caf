"""One mode of a protocol: which images are searched for in which."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from reidkit.data import Dataset, Record
from reidkit.errors import UsageError
from reidkit.evaluation.metrics import PROTOCOLS, evaluate
from reidkit.evaluation.reranking import rerank

RANKS = (1, 5, 10, 20)


@dataclass(frozen=True)
class Search:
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

    def score(self, features_of: Callable[[Sequence[Record]], Tensor], reranked: bool = False) -> dict[str, Any]:
        """The entry of results.json: each metric is computed per trial, then averaged."""
        query, trials = features_of(self.queries), []
        query_tags = _tags("query", self.queries)
        for gallery in self.galleries:
            pair = {"query": query, "gallery": features_of(gallery)}
            inputs: dict[str, Any] = {"distance": rerank(pair["query"], pair["gallery"])} if reranked else pair
            trials.append(evaluate(**inputs, **query_tags, **_tags("gallery", gallery), protocol=self.protocol))
        cmc, rules = np.mean([trial.cmc for trial in trials], axis=0), PROTOCOLS[self.protocol]
        return {
            "mode": self.mode,
            "trials": len(trials),
            **{f"rank{rank}": float(cmc[rank - 1]) for rank in RANKS},
            "mAP": float(np.mean([trial.mAP for trial in trials])),
            "mINP": float(np.mean([trial.mINP for trial in trials])),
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


def _tags(role: str, records: Sequence[Record]) -> dict[str, Any]:
    ids, cameras = np.array([(record.identity, record.camera) for record in records]).T
    return {f"{role}_ids": ids, f"{role}_cameras": cameras}


class Evaluator(Protocol):
    def __call__(self, dataset: Dataset) -> Sequence[Search]:
        """Draw the searches. This runs before training, so that a mistake costs nothing."""
