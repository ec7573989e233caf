"""What a report shows of a model at work."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.data import MODALITIES, Dataset, Modality, Record
from reidkit.evaluation import Search
from reidkit.evaluation.metrics import PROTOCOLS, Tags
from reidkit.evaluation.search import FeaturesOf
from reidkit.inference import Model
from reidkit.labels import centroids
from reidkit.samplers import members_by_label
from reidkit.utils.arrays import row_blocks

QUERIES = 100
SHOWN = 10
MEMBERS = 6


class Retrieval(NamedTuple):
    query: Record
    ranking: list[tuple[Record, float]]
    rank: int
    """Of the first image of the right person."""
    first_match: tuple[Record, float]


class Pair(NamedTuple):
    cosine: float
    visible: list[Record]
    infrared: list[Record]


def retrievals(search: Search, features_of: FeaturesOf) -> list[Retrieval]:
    """A random sample of the queries against the first gallery, under the protocol's exclusions. The best is first."""
    queries, gallery = random.Random(0).sample(search.queries, min(QUERIES, len(search.queries))), search.galleries[0]
    cosines = (features_of(queries) @ features_of(gallery).T).cpu()
    asked, offered = Tags.of(queries), Tags.of(gallery)
    if excluded := PROTOCOLS[search.protocol].excluded:
        cosines.masked_fill_(excluded(asked.at((slice(None), None)), offered), -torch.inf)
    found = []
    for query, row in zip(queries, cosines, strict=True):
        order = row.argsort(descending=True, stable=True)[: int(row.isfinite().sum())]
        for place in (offered.ids[order] == query.identity).nonzero()[:1, 0].tolist():
            *ranking, first = [(gallery[each], float(row[each])) for each in [*order[:SHOWN], order[place]]]
            found.append(Retrieval(query, ranking, place + 1, first))
    return sorted(found, key=lambda each: each.rank)


def mutual_matches(model: Model, dataset: Dataset, labels: Mapping[Modality, Tensor]) -> tuple[list[Pair], int]:
    """The clusters that are each other's nearest across modalities, closest first, and how many there could be.

    A few random members stand for each cluster.
    """
    rng, groups, centres = random.Random(0), [], []
    for modality in MODALITIES:
        records, clusters = dataset.training(modality), members_by_label(labels[modality]).values()
        groups.append([[records[row] for row in rng.sample(list(each), min(MEMBERS, len(each)))] for each in clusters])
        if not clusters:
            return [], 0
        owners = torch.tensor([number for number, group in enumerate(groups[-1]) for _ in group])
        members = [each for group in groups[-1] for each in group]
        centres.append(centroids(embed_records(model, dataset, members), owners))
    nearest = [
        [other for block in row_blocks(len(own), len(others)) for other in (own[block] @ others.T).argmax(1).tolist()]
        for own, others in (centres, centres[::-1])
    ]
    pairs = [
        Pair(float(centres[0][own] @ centres[1][other]), groups[0][own], groups[1][other])
        for own, other in enumerate(nearest[0])
        if nearest[1][other] == own
    ]
    return sorted(pairs, reverse=True), min(map(len, groups))


def embed_records(model: Model, dataset: Dataset, records: Sequence[Record]) -> Tensor:
    features = torch.empty(len(records), model.encoder.width)
    for modality in MODALITIES:
        rows = [row for row, record in enumerate(records) if record.modality == modality]
        features[rows] = model.embed([dataset.root / records[row].path for row in rows], modality=modality)
    return features
