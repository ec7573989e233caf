"""What a method asks of the stages before it, and what they hand over."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from reidkit.assigners import Assigner
from reidkit.data import MODALITIES, Modality
from reidkit.labeling import Constraints, FixedLabels, Labeler
from reidkit.methods.cluster_contrast import SelfTraining
from reidkit.models import Encoder
from reidkit.training import Method, Stage, Term


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a method asks of the rest of the run. A method states it in its class attribute `needs`."""

    labeler: str | None = None
    """The name of the default labeler. With `none` the run has no labeling stage, and takes no labeler."""
    assigner: str = "none"
    """The name of the default assigner. A method with `none` takes no other."""
    infrared: bool = True
    """Whether it needs infrared images. If not, it still gets those that the data set has."""
    labeler_weights: bool = False
    """Whether it continues the labeler's network, which is then trained even under fixed labels."""
    relabels: bool = False
    """Whether it calls the labeler again each epoch. The run warns when the chosen labeler cannot serve."""
    clusters: bool = False
    """Whether it calls the labeler on features of its own. A labeler that does not train itself then has no stage."""
    augmented_scores: bool = False
    """Whether it can serve an assigner that needs scores from channel-augmented images."""
    self_training: SelfTraining = SelfTraining()
    """The default options with which a plain labeler is self-trained."""


@dataclass(frozen=True)
class Handover:
    """What the labeling stage leaves to the method."""

    labels: Mapping[Modality, Tensor]
    """For each modality in the options' `modalities`, a pseudo-label for each training image, or -1 for an outlier."""
    encoder: Encoder | None = None
    """The labeler's network, if it trained one and the method needs it."""
    labeler: Labeler | None = None
    """The labeler itself, if it is a plain one that could label again."""
    assigner: Assigner | None = None
    """The chosen assigner. It is None under the assigners `none` and `truth`."""
    true_classes: Tensor | None = None
    """Under the assigners `truth` and `file`, this is the visible class of each infrared image, or -1."""
    modalities: tuple[Modality, ...] = MODALITIES
    """The modalities that have training images."""
    constraints: Constraints | None = None
    """What the method's option `constraints`, if it has one, lets it know of the training images."""

    def continued(self, encoder: Encoder) -> Encoder:
        """Copy the labeler's weights into the encoder, and return it."""
        if self.encoder is not None:
            encoder.inherit(self.encoder.target_state())
        return encoder

    def relabeler(self) -> Labeler:
        """Return the labeler if it can label again, or else its last labels. True links hold only for those."""
        return self.labeler if self.labeler is not None and self.true_classes is None else FixedLabels(self.labels)


def with_terms(main: Stage, changes: Mapping[str, Term], images: int) -> Stage:
    """Return a stage that configures the loss terms of whatever it fits. No label reaches the number of `images`."""

    class Configuring:
        def fit(self, stage: str, method: Method, *schedule: Any, **options: Any) -> None:
            # A side stage, such as pre-training, need not have every term of the main one.
            known = {key: each for key, each in changes.items() if each.loss is not None or key in method.terms.weights}
            method.configure(changes if stage == main.name else known, images)
            main.loop.fit(stage, method, *schedule, **options)

        def __getattr__(self, name: str) -> Any:
            return getattr(main.loop, name)

    return replace(main, loop=Configuring())
