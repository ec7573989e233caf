"""The base of methods that continue a labeler's training on both modalities, as ADCA, PGM, ASM and BMIL do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from reidkit.crossmodal import CrossModal, Handover
from reidkit.data import MODALITIES, Modality
from reidkit.labeling import Labeler
from reidkit.methods.cluster_contrast import ClusterContrast, TwoStreamTraining
from reidkit.training import Stage


@dataclass(frozen=True, kw_only=True)
class TwoStreamMethod(TwoStreamTraining, CrossModal):
    modalities: ClassVar[tuple[Modality, ...]] = MODALITIES
    uses_labeler_weights: ClassVar[bool] = True
    self_training: ClassVar[TwoStreamTraining] = TwoStreamTraining()


class TwoStreamContrast(ClusterContrast):
    """Starts from the labeling stage's weights and labels, with a fresh optimiser."""

    def __init__(
        self,
        options: TwoStreamMethod,
        stage: Stage,
        handover: Handover,
        labeler: Labeler,
        weights: Mapping[str, float] = {},
    ) -> None:
        images = {modality: stage.images(modality) for modality in MODALITIES}
        super().__init__(options, handover.continued(stage.encoder()), images, labeler, weights)
        for modality, stream in self.modalities.items():
            stream.labels.copy_(handover.labels[modality])

    def finish(self) -> None:
        """The last epoch's labels stand, since the links between the modalities refer to them."""
