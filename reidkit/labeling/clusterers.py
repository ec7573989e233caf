"""Plain labelers, which map features to labels and leave the training to the core."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from reidkit.clustering import Backend, Graph, Variant, dbscan, jaccard_graph
from reidkit.data import Modality
from reidkit.labels import renumber
from reidkit.options import Count, Radius
from reidkit.utils.arrays import Integers, integers


class Samples(NamedTuple):
    cameras: Tensor
    modality: Modality


class Labeler(Protocol):
    def __call__(self, features: Tensor, samples: Samples) -> Integers:
        """One integer for each unit row of `features`, -1 to leave it out."""


@dataclass(frozen=True)
class FixedLabels:
    labels: Mapping[Modality, Tensor]

    def __call__(self, features: Tensor, samples: Samples) -> Tensor:
        return self.labels[samples.modality]


def call_labeler(labeler: Labeler, features: Tensor, samples: Samples) -> Tensor:
    """The labeler's answer, checked and renumbered."""
    # Copies, since the caller goes on to use what the labeler might change in place. Dbscan only reads, in any type.
    reads = type(labeler).__call__ is Dbscan.__call__
    given = features if reads else features.to(torch.promote_types(features.dtype, torch.float32), copy=True)
    answer = labeler(given, samples._replace(cameras=samples.cameras.to(features.device, copy=True)))
    labels = integers(answer, f"The labels from {type(labeler).__name__}", len(features))
    return renumber(labels.to(features.device))


@dataclass(frozen=True, kw_only=True)
class JaccardOptions:
    k1: Count = 30
    k2: Count = 6
    min_samples: Count = 4
    neighbours: Backend = "exact"

    def __post_init__(self) -> None:
        if self.k2 > self.k1:
            raise ValueError(f"k2 ({self.k2}) cannot exceed k1 ({self.k1}).")

    def graph(self, features: Tensor, eps: float) -> Graph:
        variant: Variant = getattr(self, "variant", "cluster")
        return jaccard_graph(features, k1=self.k1, k2=self.k2, eps=eps, variant=variant, neighbours=self.neighbours)

    def clusters(self, features: Tensor, eps: float) -> Tensor:
        return dbscan(self.graph(features, eps), eps=eps, min_samples=self.min_samples)


@dataclass(frozen=True, kw_only=True)
class DbscanOptions(JaccardOptions):
    eps: Radius = 0.6


@dataclass(frozen=True, kw_only=True)
class Dbscan(DbscanOptions):
    """DBSCAN on the k-reciprocal Jaccard distance. With self-training, this is Cluster Contrast."""

    variant: Variant = "cluster"

    def __call__(self, features: Tensor, samples: Samples) -> Tensor:
        return self.clusters(features, self.eps)
