"""Assigners, which say which visible class each infrared item belongs to: the contract, `none` and `truth`."""

from typing import Protocol

from torch import Tensor

from reidkit.data import Dataset
from reidkit.errors import UsageError
from reidkit.labeling import TrueLabeler
from reidkit.labels import commonest
from reidkit.utils.arrays import Integers, integers


class Assigner(Protocol):
    def __call__(self, scores: Tensor, /, *augmented: Tensor) -> Integers:
        """A column for each row of `scores`, or -1. A higher score is a better match.

        Rows are infrared items and columns are visible classes. A method that matches clusters also asks the other
        way round. An assigner with `augmented = True` gets a second matrix, from channel-augmented visible images.
        """


class NoAssigner:
    """Links nothing: infrared images get no visible class."""


class TrueAssigner:
    """Links by the data set's own identities: the supervised setting."""

    def read(self, dataset: Dataset, visible_labels: Tensor) -> Tensor:
        """For each infrared image, the visible class that holds most images of its person, or -1."""
        visible, infrared = (TrueLabeler().read(dataset, modality) for modality in ("visible", "infrared"))
        people = int(max(visible.max(), infrared.max())) + 1
        # The one entry after the people's is -1, and serves the images of unknown people.
        return commonest(visible_labels.cpu(), visible, people + 1)[infrared]


def needs_augmented_scores(assigner: object) -> bool:
    return getattr(assigner, "augmented", False) is True


def call_assigner(assigner: Assigner, scores: Tensor, *augmented: Tensor) -> Tensor:
    """The assigner's answer, checked."""
    name = f"The targets from {type(assigner).__name__}"
    targets = integers(assigner(scores, *augmented), name, len(scores)).to(scores.device)
    if targets.min() < -1 or targets.max() >= scores.shape[1]:
        raise UsageError(f"{name} must be from -1 to {scores.shape[1] - 1}, not {targets.min()} to {targets.max()}.")
    return targets
