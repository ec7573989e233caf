"""The base of methods that continue a labeler's training on both modalities, as ADCA, PGM and ASM do."""

from reidkit.data import MODALITIES
from reidkit.labeling import Labeler
from reidkit.methods.cluster_contrast import ClusterContrast, TwoStreamTraining
from reidkit.methods.contract import Handover, Needs
from reidkit.training import Stage


class TwoStreamContrast(ClusterContrast):
    """Dual contrastive learning: each modality is contrasted against its own clusters, and nothing links them.

    It starts from the labeling stage's weights and labels, with a fresh optimiser (Yang et al., ADCA, ACM MM 2022).
    """

    class Options(TwoStreamTraining):
        """A subclass nests its own."""

    needs = Needs(labeler_weights=True, relabels=True, self_training=TwoStreamTraining())

    def __init__(
        self, options: TwoStreamTraining, stage: Stage, handover: Handover, labeler: Labeler | None = None
    ) -> None:
        images = {modality: stage.images(modality) for modality in MODALITIES}
        labeler = handover.relabeler() if labeler is None else labeler
        super().__init__(options, handover.continued(stage.encoder()), images, labeler)
        for modality, stream in self.modalities.items():
            stream.labels.copy_(handover.labels[modality])

    def finish(self) -> None:
        """The last epoch's labels stand, since the links between the modalities refer to them."""
