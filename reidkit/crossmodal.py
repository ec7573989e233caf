"""What links the spectra: assigners, and the procedures of the cross-modality stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from reidkit.arrays import Integers, integers
from reidkit.data import Dataset, Modality
from reidkit.errors import UsageError
from reidkit.labeling import FixedLabels, Labeler, SelfTraining, TrueLabeler
from reidkit.labels import commonest
from reidkit.models import Encoder
from reidkit.training import Method, Procedure, Stage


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


@dataclass(frozen=True)
class Handover:
    """What the labeling stage leaves to the cross-modality stage."""

    labels: Mapping[Modality, Tensor]
    encoder: Encoder | None = None
    """The labeler's network, if it trained one."""
    labeler: Labeler | None = None
    """The labeler itself, if it is a plain one that could label again."""
    assigner: Assigner | None = None
    """None under the assigners `none` and `truth`."""
    true_classes: Tensor | None = None
    """Under the assigner `truth` only: the visible class of each infrared image."""

    def continued(self, encoder: Encoder) -> Encoder:
        """The encoder, with the labeler's weights."""
        if self.encoder is not None:
            encoder.inherit(self.encoder.target_state())
        return encoder

    def relabeler(self) -> Labeler:
        """The labeler if it can label again, else its last labels. True links hold only for those."""
        return self.labeler if self.labeler is not None and self.true_classes is None else FixedLabels(self.labels)


class Recipe:
    """What a method asks of the stages before it."""

    spectra: ClassVar[tuple[Modality, ...]] = ("visible",)
    """Those that the labeler labels."""
    assigner: ClassVar[str] = "none"
    """The name of the default one. A method with `none` takes no other."""
    augmented_scores: ClassVar[bool] = False
    """Whether it can serve an assigner that needs them."""
    uses_labeler_weights: ClassVar[bool] = False
    self_training: ClassVar[SelfTraining] = SelfTraining()
    """How a plain labeler is trained by default."""


class NoMethod(Recipe):
    """No cross-modality stage: the labeler's network is the model, as in ordinary visible-only ReID."""

    uses_labeler_weights = True


@dataclass(frozen=True, kw_only=True)
class CrossModal(Procedure, Recipe):
    """The procedure of a cross-modality stage."""

    def train(self, stage: Stage, handover: Handover) -> Method:
        raise NotImplementedError
