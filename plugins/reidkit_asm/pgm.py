"""PGM: progressive graph matching, and alternate cross contrastive learning."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reidkit.crossmodal import Handover
from reidkit.data import MODALITIES, Modality
from reidkit.methods.cluster_contrast import MemoryOptions
from reidkit.options import Weight
from reidkit.training import Batch, Method, Output, Plan, Stage
from reidkit_asm.linking import OTHER, LinkedContrast, Linking, matched_loss


@dataclass(frozen=True, kw_only=True)
class PGM(Linking):
    """PGM: clusters are made and matched again each epoch, and the two directions are trained in turn."""

    memory: MemoryOptions = MemoryOptions(momentum=0.2, rule="hard")
    cross_weight: Weight = 0.25
    assigner: ClassVar[str] = "pgm"

    def train(self, stage: Stage, handover: Handover) -> Method:
        return stage.fit(AlternateContrast(self, stage, handover))


class AlternateContrast(LinkedContrast):
    def __init__(self, options: PGM, stage: Stage, handover: Handover) -> None:
        super().__init__(options, stage, handover, handover.relabeler(), {"cross": options.cross_weight})
        self.turn = nn.Buffer(torch.tensor(0))
        """The modality whose images are this epoch's anchors."""

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        self.relabel()
        self.link()
        self.turn.fill_(epoch % 2)
        return self.draw(self.labels(), steps, rng)

    def targets(self, modality: Modality, labels: Tensor) -> Tensor:
        """Out of its turn a modality has no targets, so that one recorded step serves both directions."""
        return torch.where(self.turn == MODALITIES.index(modality), self.counterparts(modality)[labels], -1)

    def forward(self, batch: Batch) -> Output:
        own, terms = super().forward(batch), []
        for modality in MODALITIES:
            features, labels = own.features[modality]
            terms.append(
                matched_loss(self.modalities[OTHER[modality]].memory.logits(features), self.targets(modality, labels))
            )
        return Output({**own.losses, "cross": terms[0] + terms[1]}, own.features)

    def update(self, batch: Batch, output: Output) -> None:
        for modality in MODALITIES:
            features, labels = output.features[modality]
            self.modalities[OTHER[modality]].memory.update(features, self.targets(modality, labels))
        super().update(batch, output)
