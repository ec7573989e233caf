"""Plain labelers, which map features to labels and leave the training to the core."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from reidkit.arrays import Integers, integers
from reidkit.clustering import Variant, cluster
from reidkit.data import ImageSet, Modality
from reidkit.labels import renumber
from reidkit.options import Count, Radius


class Samples(NamedTuple):
    cameras: Tensor
    modality: Modality


class Labeler(Protocol):
    def __call__(self, features: Tensor, samples: Samples) -> Integers:
        """One integer for each unit row of `features`, -1 to leave it out."""


def call_labeler(labeler: Labeler, features: Tensor, images: ImageSet) -> Tensor:
    """The labeler's answer, checked and renumbered."""
    # Copies, since the caller goes on to use what the labeler might change in place.
    answer = labeler(features.clone(), Samples(images.cameras.to(features.device, copy=True), images.modality))
    labels = integers(answer, f"The labels from {type(labeler).__name__}", len(features))
    return renumber(labels.to(features.device))


@dataclass(frozen=True)
class Dbscan:
    """DBSCAN on the k-reciprocal Jaccard distance. With self-training, this is Cluster Contrast."""

    k1: Count = 30
    k2: Count = 6
    eps: Radius = 0.6
    min_samples: Count = 4
    variant: Variant = "cluster"

    def __post_init__(self) -> None:
        if self.k2 > self.k1:
            raise ValueError(f"k2 ({self.k2}) cannot exceed k1 ({self.k1}).")

    def __call__(self, features: Tensor, samples: Samples) -> Tensor:
        return cluster(
            features, k1=self.k1, k2=self.k2, eps=self.eps, min_samples=self.min_samples, variant=self.variant
        )
