"""Scoring encoders on a data set's test split."""

import platform
from importlib.metadata import version
from typing import Any

import torch

import reidkit
from reidkit.config import Scoring
from reidkit.data import MODALITIES, Dataset, ImageSet, Preprocessing
from reidkit.evaluation.search import FeaturesOf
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
        return self.score_features(self.embed(encoder, mirror), mirror)

    def embed(self, encoder: Encoder, mirror: bool) -> FeaturesOf:
        """Embed the searches' images once, and return a look-up of their features."""
        features = torch.cat([embed(encoder, images, mirror=mirror) for images in self.images] or [torch.empty(0)])
        return lambda records: features[[self.rows[record] for record in records]]

    def score_features(self, features_of: FeaturesOf, mirror: bool) -> list[dict[str, Any]]:
        definition = {"feature": "unit embedding after the neck, by cosine", "mirror": mirror}
        return [search.score(features_of, self.reranked) | definition for search in self.searches]


def versions() -> dict[str, str]:
    libraries = {package: version(package) for package in ("torch", "torchvision", "kornia", "pillow")}
    return {"reidkit": reidkit.__version__, "python": platform.python_version(), **libraries}
