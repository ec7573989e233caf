"""Plain labelers, which map features to labels and leave the training to the core."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from reidkit.arrays import Integers, integers
from reidkit.clustering import Variant, cluster
from reidkit.data import Modality
from reidkit.labels import renumber
from reidkit.options import Count, Radius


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
    # Copies, since the caller goes on to use what the labeler might change in place.
    answer = labeler(features.clone(), samples._replace(cameras=samples.cameras.to(features.device, copy=True)))
    labels = integers(answer, f"The labels from {type(labeler).__name__}", len(features))
    return renumber(labels.to(features.device))


def check_neighbour_counts(k1: int, k2: int) -> None:
    if k2 > k1:
        raise ValueError(f"k2 ({k2}) cannot exceed k1 ({k1}).")


@dataclass(frozen=True, kw_only=True)
class DbscanOptions:
    k1: Count = 30
    k2: Count = 6
    eps: Radius = 0.6
    min_samples: Count = 4

    def __post_init__(self) -> None:
        check_neighbour_counts(self.k1, self.k2)


@dataclass(frozen=True, kw_only=True)
class Dbscan(DbscanOptions):
    """DBSCAN on the k-reciprocal Jaccard distance. With self-training, this is Cluster Contrast."""

    variant: Variant = "cluster"

    def __call__(self, features: Tensor, samples: Samples) -> Tensor:
        return cluster(
            features, k1=self.k1, k2=self.k2, eps=self.eps, min_samples=self.min_samples, variant=self.variant
        )
