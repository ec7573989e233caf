"""PGM: progressive graph matching, and alternate cross contrastive learning."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.assigners import is_soft
from reidkit.augmentation import View
from reidkit.data import MODALITIES, Modality
from reidkit.methods import Handover
from reidkit.methods.cluster_contrast import MemoryOptions, TwoStreamTraining
from reidkit.options import Weight
from reidkit.training import Batch, Output, Plan, Stage, Terms
from reidkit_asm.linking import MATCHING_VIEW, OTHER, LinkedContrast, matched_loss

CANDIDATES = 32
"""A soft target keeps its largest shares only, so that no buffer is clusters by clusters."""


class PGM(LinkedContrast):
    """PGM: clusters are made and matched again each epoch, and the two directions are trained in turn.

    The term `cross` is the cross-entropy of one modality's images against the other's memory, with each cluster's
    match as the target. The anchors are visible in even epochs, and infrared in odd ones (Wu and Ye, CVPR 2023).
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(TwoStreamTraining):
        memory: MemoryOptions = MemoryOptions(momentum=0.2, rule="hard")
        cross_weight: Weight = 0.25

        matching_view: View = MATCHING_VIEW
        """This is how visible images are seen for the augmented centroids."""

        def loss_terms(self) -> Terms:
            return {**super().loss_terms(), "cross": self.cross_weight}

    needs = replace(LinkedContrast.needs, assigner="pgm")

    def __init__(self, options: Options, stage: Stage, handover: Handover) -> None:
        super().__init__(options, stage, handover, handover.relabeler(), options.matching_view)
        self.turn = nn.Buffer(torch.tensor(0))
        """The modality whose images are this epoch's anchors."""
        self.soft = is_soft(self.assigner)
        if self.soft:
            shape = (
                *self.matches.shape,
                min(CANDIDATES, *(len(each.memory.bank) for each in self.modalities.values())),
            )
            self.candidates, self.shares = nn.Buffer(torch.zeros(shape).long()), nn.Buffer(torch.zeros(shape))

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        self.relabel()
        for side, (_, shares) in enumerate(self.link()):
            if shares is not None:
                kept, candidates = shares.topk(min(self.shares.shape[2], shares.shape[1]), dim=1)
                self.shares[side].zero_()[: len(kept), : kept.shape[1]] = F.normalize(kept, p=1)
                self.candidates[side].zero_()[: len(kept), : kept.shape[1]] = candidates
        self.turn.fill_(epoch % 2)
        return self.draw(self.labels(), steps, rng)

    def targets(self, modality: Modality, labels: Tensor) -> Tensor:
        """Out of its turn a modality has no targets, so that one recorded step serves both directions."""
        return torch.where(self.turn == MODALITIES.index(modality), self.counterparts(modality)[labels], -1)

    def cross_loss(self, modality: Modality, logits: Tensor, labels: Tensor) -> Tensor:
        if not self.soft:
            return matched_loss(logits, self.targets(modality, labels))
        side = MODALITIES.index(modality)
        likelihoods = self.shares[side][labels] * logits.log_softmax(dim=1).gather(1, self.candidates[side][labels])
        return -likelihoods.sum(dim=1).mean() * (self.turn == side)

    def forward(self, batch: Batch) -> Output:
        own, terms = super().forward(batch), []
        for modality in MODALITIES:
            features, labels = own.features[modality]
            terms.append(self.cross_loss(modality, self.modalities[OTHER[modality]].memory.logits(features), labels))
        return Output({**own.losses, "cross": terms[0] + terms[1]}, own.features)

    def update(self, batch: Batch, output: Output) -> None:
        for modality in MODALITIES:
            features, labels = output.features[modality]
            self.modalities[OTHER[modality]].memory.update(features, self.targets(modality, labels))
        super().update(batch, output)
