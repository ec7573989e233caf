"""ASM's second stage. The soft-label update and both losses are reconstructions."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.augmentation import View
from reidkit.data import MODALITIES
from reidkit.labeling import FixedLabels
from reidkit.labels import cluster_count, least_typical
from reidkit.memories import ClusterMemory, update_with_hardest
from reidkit.methods import Handover
from reidkit.methods.cluster_contrast import MemoryOptions, TwoStreamTraining
from reidkit.options import Fraction, Weight
from reidkit.training import Batch, Output, Plan, Stage, Terms
from reidkit_asm.linking import MATCHING_VIEW, OTHER, LinkedContrast, matched_loss


class SoftLabels(nn.Module):
    """Keeps, for each cluster, a running mean of its matches among the other modality's clusters."""

    def __init__(self, clusters: int, others: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.shares = nn.Buffer(torch.zeros(clusters, others))
        self.likeliest = nn.Buffer(torch.full((clusters,), -1))

    def blend(self, matches: Tensor, shares: Tensor | None = None) -> None:
        """Take in the newest (clusters,) matches, or a soft assigner's (clusters, others) shares."""
        newest = F.one_hot(matches + 1, self.shares.shape[1] + 1)[:, 1:].float() if shares is None else shares
        # A first match is taken whole, and a cluster left unmatched keeps what it had.
        rate = torch.where(self.shares.any(dim=1), self.alpha, 1.0) * (matches >= 0)
        self.shares.lerp_(newest, rate[:, None])
        # Ties are routine at alpha 0.5. They go to the newest match.
        self.likeliest.copy_((self.shares + 1e-6 * newest).argmax(dim=1).where(self.shares.any(dim=1), -1))

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits[:, : self.shares.shape[1]], self.shares[labels])


class ASM(LinkedContrast):
    """ASM: frozen clusters, matched each epoch, with soft labels that remember the earlier matches.

    The term `soft` is the cross-entropy against the other modality's centroids, with the soft labels as targets
    (Pang et al., ICCV 2025, Eq. 10-13). `hard` is that against its least typical members (Eq. 15-17).
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(TwoStreamTraining):
        memory: MemoryOptions = MemoryOptions(momentum=0.2, rule="mean")
        alpha: Fraction = 0.5
        """This is the weight of the newest match in a soft label."""
        soft_weight: Weight = 0.5
        hard_weight: Weight = 0.5

        matching_view: View = MATCHING_VIEW
        """This is how visible images are seen for the augmented centroids."""

        def loss_terms(self) -> Terms:
            return {**super().loss_terms(), "soft": self.soft_weight, "hard": self.hard_weight}

    needs = replace(LinkedContrast.needs, assigner="asm", relabels=False)

    def __init__(self, options: Options, stage: Stage, handover: Handover) -> None:
        # The labels are frozen, or a soft label's columns would change their meaning.
        super().__init__(options, stage, handover, FixedLabels(handover.labels), options.matching_view)
        counts = {modality: cluster_count(handover.labels[modality]) for modality in MODALITIES}
        self.soft = {each: SoftLabels(counts[each], counts[OTHER[each]], options.alpha) for each in MODALITIES}
        self.outlying = {
            each: ClusterMemory(counts[each], self.encoder.width, temperature=options.memory.temperature)
            for each in MODALITIES
        }
        self.state = nn.ModuleList([*self.soft.values(), *self.outlying.values()])

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        features, augmented = self.relabel(), self.augmented_features()
        for labels, assignment in zip(self.soft.values(), self.link(augmented), strict=False):
            labels.blend(*assignment)
        for modality, stream in self.modalities.items():
            views = [features[modality], augmented] if modality == "visible" else [features[modality]]
            centres = stream.memory.bank[stream.memory.active]
            self.outlying[modality].reset(least_typical(torch.cat(views), stream.labels.repeat(len(views)), centres))
        return self.draw(self.labels(), steps, rng)

    def forward(self, batch: Batch) -> Output:
        own, soft, hard = super().forward(batch), [], []
        for modality, other in OTHER.items():
            (features, labels), targets = own.features[modality], self.soft[modality]
            soft.append(targets.loss(self.modalities[other].memory.logits(features), labels))
            hard.append(matched_loss(self.outlying[other].logits(features), targets.likeliest[labels]))
        return Output({**own.losses, "soft": soft[0] + soft[1], "hard": hard[0] + hard[1]}, own.features)

    def update(self, batch: Batch, output: Output) -> None:
        for modality, stream in self.modalities.items():
            update_with_hardest(stream.memory, self.outlying[modality], *output.features[modality])
