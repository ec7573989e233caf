"""The two entries of the kind `method` that are not a single `Method`: a sequence of stages, and no stage at all."""

from dataclasses import dataclass
from typing import ClassVar

from reidkit.data import Modality
from reidkit.methods import Handover, Needs
from reidkit.training import Method, Procedure, Stage

__all__ = ["CrossModal", "Handover", "NoMethod"]


@dataclass(frozen=True, kw_only=True)
class CrossModal(Procedure):
    """Options that run their own training, for a method that fits several networks in turn."""

    assigner: ClassVar[str] = "none"
    """The name of the default assigner. This and the next two are short for fields of `needs`."""
    augmented_scores: ClassVar[bool] = False
    uses_labeler_weights: ClassVar[bool] = False

    @property
    def needs(self) -> Needs:
        return Needs(
            assigner=self.assigner,
            augmented_scores=self.augmented_scores,
            labeler_weights=self.uses_labeler_weights,
            self_training=getattr(self, "self_training", Needs.self_training),
        )

    def train(self, stage: Stage, handover: Handover) -> Method:
        """Pass one or more methods to `stage.fit`, and return the one whose encoder is the run's model."""
        raise NotImplementedError


class NoMethod:
    """No cross-modality stage: the labeler's network is the model, as in ordinary visible-only ReID."""

    modalities: tuple[Modality, ...] = ("visible",)
    needs = Needs(infrared=False, labeler_weights=True)
