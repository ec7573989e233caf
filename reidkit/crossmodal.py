"""What links the modalities: assigners, and the procedures of the cross-modality stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from reidkit.assigners import Assigner
from reidkit.data import Modality
from reidkit.labeling import FixedLabels, Labeler
from reidkit.methods.cluster_contrast import SelfTraining
from reidkit.models import Encoder
from reidkit.training import Method, Procedure, Stage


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

    modalities: ClassVar[tuple[Modality, ...]] = ("visible",)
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
