"""ASM's second stage. The soft-label update and both losses are reconstructions."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.crossmodal import Handover
from reidkit.data import MODALITIES
from reidkit.labeling import FixedLabels
from reidkit.labels import cluster_count, least_typical
from reidkit.memories import ClusterMemory, least_similar, write_once
from reidkit.methods.cluster_contrast import MemoryOptions
from reidkit.options import Fraction, Weight
from reidkit.training import Batch, Method, Output, Plan, Stage
from reidkit_asm.linking import OTHER, LinkedContrast, Linking, matched_loss


@dataclass(frozen=True, kw_only=True)
class ASM(Linking):
    """ASM: frozen clusters, matched each epoch, with soft labels that remember the earlier matches."""

    memory: MemoryOptions = MemoryOptions(momentum=0.2, rule="mean")
    alpha: Fraction = 0.5
    """The weight of the newest match in a soft label."""
    soft_weight: Weight = 0.5
    hard_weight: Weight = 0.5
    assigner: ClassVar[str] = "asm"

    def train(self, stage: Stage, handover: Handover) -> Method:
        return stage.fit(SoftenedContrast(self, stage, handover))


class SoftLabels(nn.Module):
    """For each cluster, a running mean of its matches among the other modality's clusters."""

    def __init__(self, clusters: int, others: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.shares = nn.Buffer(torch.zeros(clusters, others))
        self.likeliest = nn.Buffer(torch.full((clusters,), -1))

    def blend(self, matches: Tensor) -> None:
        newest = F.one_hot(matches + 1, self.shares.shape[1] + 1)[:, 1:].float()
        # A first match is taken whole, and a cluster left unmatched keeps what it had.
        rate = torch.where(self.shares.any(dim=1), self.alpha, 1.0) * (matches >= 0)
        self.shares.lerp_(newest, rate[:, None])
        # Ties are routine at alpha 0.5. They go to the newest match.
        self.likeliest.copy_((self.shares + 1e-6 * newest).argmax(dim=1).where(self.shares.any(dim=1), -1))

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits[:, : self.shares.shape[1]], self.shares[labels])


class SoftenedContrast(LinkedContrast):
    def __init__(self, options: ASM, stage: Stage, handover: Handover) -> None:
        # The labels are frozen, or a soft label's columns would change their meaning.
        weights = {"soft": options.soft_weight, "hard": options.hard_weight}
        super().__init__(options, stage, handover, FixedLabels(handover.labels), weights)
        counts = {modality: cluster_count(handover.labels[modality]) for modality in MODALITIES}
        self.soft = {each: SoftLabels(counts[each], counts[OTHER[each]], options.alpha) for each in MODALITIES}
        self.outlying = {
            each: ClusterMemory(counts[each], self.encoder.width, temperature=options.memory.temperature)
            for each in MODALITIES
        }
        self.state = nn.ModuleList([*self.soft.values(), *self.outlying.values()])

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        features, augmented = self.relabel(), self.augmented_features()
        self.link(augmented)
        for modality, stream in self.modalities.items():
            self.soft[modality].blend(self.counterparts(modality)[: len(self.soft[modality].shares)])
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
            features, labels = output.features[modality]
            # Hardness is judged against the centroid, before that moves.
            hardest = least_similar(stream.memory.bank, labels, F.normalize(features, dim=1))
            write_once(self.outlying[modality].bank, labels, hardest, stream.memory.momentum)
        super().update(batch, output)
