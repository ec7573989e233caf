"""Scoring encoders on a data set's test split."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

import reidkit
from reidkit.config import Scoring
from reidkit.data import MODALITIES, Dataset, ImageSet, Preprocessing, Record
from reidkit.inference import embed
from reidkit.models import Encoder


class Scorer:
    """Holds only the images that some search uses: for SYSU-MM01's single-shot trials, about two thirds of them."""

    def __init__(self, scoring: Scoring, dataset: Dataset, preprocessing: Preprocessing) -> None:
        self.searches, self.reranked = scoring.evaluator(dataset), scoring.config.evaluation.rerank
        lists = [records for search in self.searches for records in (search.queries, *search.galleries)]
        used = {record for records in lists for record in records}
        modalities = [sorted(record for record in used if record.modality == modality) for modality in MODALITIES]
        device = scoring.runtime.device
        self.images = [ImageSet.load(dataset.root, records, preprocessing, device) for records in modalities if records]
        self.rows = {record: row for row, record in enumerate(record for records in modalities for record in records)}

    def score(self, encoder: Encoder, mirror: bool) -> list[dict[str, Any]]:
        if not self.searches:
            return []
        features = torch.cat([embed(encoder, images, mirror=mirror) for images in self.images])

        def features_of(records: Sequence[Record]) -> Tensor:
            return features[[self.rows[record] for record in records]]

        definition = {"feature": "unit embedding after the neck, by cosine", "mirror": mirror}
        return [search.score(features_of, self.reranked) | definition for search in self.searches]


def versions() -> dict[str, str]:
    libraries = {package: version(package) for package in ("torch", "torchvision", "kornia", "pillow")}
    return {"reidkit": reidkit.__version__, "python": platform.python_version(), **libraries}
