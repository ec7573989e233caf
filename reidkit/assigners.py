"""Assigners, which say which visible class each infrared item is of: the contract, `none`, `truth` and `file`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.data import Dataset, Modality
from reidkit.errors import UsageError
from reidkit.labeling import FileLabeler, TrueLabeler
from reidkit.labels import centroids, commonest
from reidkit.utils.arrays import Array, dot_products, integers, matrix

logger = logging.getLogger(__name__)

DENSE_SCORES = 2**26
"""Up to so many scores, which is 8,192 a side, are held and matched as one matrix."""


@dataclass(frozen=True)
class LazyScores:
    """A (rows, columns) matrix of scores that is too large to hold, and is computed a block at a time."""

    shape: tuple[int, int]
    device: torch.device
    block: Callable[[Tensor, Tensor], Tensor]
    """Gives the scores of these row numbers for these column numbers."""

    @classmethod
    def of(cls, scores: "Array | LazyScores", name: str = "scores") -> "LazyScores":
        if isinstance(scores, LazyScores):
            return scores
        held = matrix(scores, name)
        return cls((len(held), held.shape[1]), held.device, lambda rows, columns: held[rows[:, None], columns])

    @property
    def T(self) -> "LazyScores":
        return LazyScores(self.shape[::-1], self.device, lambda rows, columns: self.block(columns, rows).T)

    def dense(self) -> Tensor:
        return self.block(*(torch.arange(count, device=self.device) for count in self.shape))


Scores = Tensor | LazyScores


def cosine_scores(rows: Tensor, columns: Tensor) -> Scores:
    """Return `rows @ columns.T` for unit rows, which beyond `DENSE_SCORES` entries is left to be computed in blocks."""
    if len(rows) * len(columns) <= DENSE_SCORES:
        return rows @ columns.T
    return LazyScores(
        (len(rows), len(columns)), rows.device, lambda down, across: dot_products(rows[down], columns[across])
    )


class Items(NamedTuple):
    """What the rows, or the columns, of an assigner's scores stand for: images or clusters of one modality."""

    features: Tensor
    """Their unit embeddings or centroids, of shape (items, width)."""
    cameras: Tensor
    """The share of each item's images under each camera, of shape (items, cameras). Both sides have all cameras."""
    modality: Modality

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, cameras: Tensor, every: Tensor, modality: Modality) -> "Items":
        """Summarise images by their labels. `every` holds the cameras of both modalities' images."""
        names, labels = every.unique(), labels.to(features.device)
        places = F.one_hot(torch.searchsorted(names, cameras), len(names)).to(features)
        return cls(centroids(features, labels), F.normalize(centroids(places, labels), p=1), modality)


class Assignment(NamedTuple):
    """An assigner's answer, checked."""

    targets: Tensor
    """The likeliest column of each row, or -1."""
    shares: Tensor | None = None
    """A soft assigner's (rows, columns) targets. Each row sums to 1, or is zero."""


class Assigner(Protocol):
    """Says which visible class each infrared image or cluster belongs to."""

    def __call__(self, scores: Tensor, /, *augmented: Tensor, **items: Items) -> Array:
        """Return a column for each row of the (rows, columns) `scores`, or -1. A higher score is a better match.

        Rows are infrared items and columns are visible classes. A method that matches clusters also asks the other
        way round. Four class attributes ask for more:

        - with `uses_features = True`, it is also given `rows` and `columns`, which are `Items`;
        - with `augmented = True`, it is given a second matrix of scores, from channel-augmented visible images;
        - with `soft = True`, it returns (rows, columns) weights of 0 or more, and a row of zeros matches nothing;
        - with `blockwise = True`, scores too many to hold come as `LazyScores`. A subclass must say so again.
        """


class NoAssigner:
    """Links nothing: infrared images get no visible class."""


class TrueAssigner:
    """Links by the data set's own identities: the supervised setting."""

    def people(self, dataset: Dataset) -> tuple[Tensor, Tensor]:
        """Return the person in each visible and in each infrared training image, or -1."""
        return TrueLabeler().read(dataset, "visible"), TrueLabeler().read(dataset, "infrared")

    def read(self, dataset: Dataset, visible_labels: Tensor) -> Tensor:
        """Return, for each infrared image, the visible class that holds most images of its person, or -1."""
        return linked_classes(*self.people(dataset), visible_labels)


@dataclass(frozen=True)
class FileAssigner(TrueAssigner):
    """Links from a label file, such as a run's labels.csv. Methods keep to them as they do to true links."""

    path: Path | None = None
    """By default, the file of the labeler `file`."""

    def beside(self, labeler: object) -> "FileAssigner":
        """Return the assigner with the labeler's file, unless it has one of its own."""
        return FileAssigner(labeler.path) if self.path is None and isinstance(labeler, FileLabeler) else self

    def people(self, dataset: Dataset) -> tuple[Tensor, Tensor]:
        """Return the file's visible labels and its infrared images' links, numbered together from 0."""
        if self.path is None:
            raise UsageError("assigner.name=file needs assigner.path, unless labeler.name=file names the file.")
        file = FileLabeler(self.path)
        visible, links = file.read(dataset, "visible"), file.links(dataset)
        found = (links >= 0) & torch.isin(links, visible)
        if not found.any():
            raise UsageError(
                f"{self.path} links no infrared image to a visible label. Give such labels in its column 'link', "
                "or choose another assigner."
            )
        if len(lost := links[(links >= 0) & ~found]):
            message = "%s links %d infrared images to labels that no visible image has, such as %d. They stay unlinked."
            logger.warning(message, self.path, len(lost), int(lost[0]))
        numbers = torch.cat([torch.tensor([-1]), visible, links]).unique(return_inverse=True)[1][1:] - 1
        return numbers[: len(visible)], numbers[len(visible) :]


def linked_classes(visible: Tensor, infrared: Tensor, visible_labels: Tensor) -> Tensor:
    """Return what `TrueAssigner.read` does, given the person in each image."""
    people = int(max(visible.max(), infrared.max())) + 1
    # The one entry after the people's is -1, and serves the images of unknown people.
    return commonest(visible_labels.cpu(), visible, people + 1)[infrared]


def needs_augmented_scores(assigner: object) -> bool:
    """Return whether the assigner also takes scores from channel-augmented images."""
    return getattr(assigner, "augmented", False) is True


def needs_features(assigner: object) -> bool:
    """Return whether the assigner also takes the features and cameras of its rows and columns."""
    return getattr(assigner, "uses_features", False) is True


def is_soft(assigner: object) -> bool:
    """Return whether the assigner gives (rows, columns) weights in place of one column for each row."""
    return getattr(assigner, "soft", False) is True


def call_assigner(assigner: Assigner, scores: Scores, *augmented: Scores, **items: Items) -> Assignment:
    """Call the assigner, with `rows` and `columns` if it needs them, and check its answer."""
    name = f"The targets from {type(assigner).__name__}"
    # Not inherited, since a subclass's own code may expect a tensor.
    blockwise = vars(type(assigner)).get("blockwise") is True
    given: list[Any] = [
        each if blockwise or not isinstance(each, LazyScores) else each.dense() for each in (scores, *augmented)
    ]
    answer = assigner(*given, **(items if needs_features(assigner) else {}))
    if is_soft(assigner):
        weights = matrix(answer, name).detach().to(scores.device)
        if weights.shape != scores.shape or weights.min() < 0:
            raise UsageError(f"{name} must be weights of 0 or more, in the scores' shape {tuple(scores.shape)}.")
        matched = weights.any(dim=1)
        shares = weights / weights.sum(dim=1).where(matched, 1)[:, None]
        return Assignment(weights.argmax(dim=1).where(matched, -1), shares.float())
    if getattr(answer, "shape", None) == scores.shape:
        raise UsageError(f"{name} are a matrix. To return soft targets, give its class the attribute `soft = True`.")
    targets = integers(answer, name, scores.shape[0]).to(scores.device)
    if targets.min() < -1 or targets.max() >= scores.shape[1]:
        raise UsageError(f"{name} must be from -1 to {scores.shape[1] - 1}, not {targets.min()} to {targets.max()}.")
    return Assignment(targets)
