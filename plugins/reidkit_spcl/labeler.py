"""SpCL's options and its training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.augmentation import STANDARD_VIEW, View
from reidkit.clustering import jaccard_graph
from reidkit.data import ImageSet, Modality
from reidkit.inference import embed
from reidkit.labels import noise_as_singletons, renumber
from reidkit.memories import HybridMemory
from reidkit.models import Architecture, Encoder
from reidkit.options import Count, Fraction, Positive, Radius
from reidkit.samplers import CrossCameraSampler, Sampler
from reidkit.training import Batch, Draw, Method, Output, Plan, Stage, TrainedLabeler
from reidkit_spcl.self_paced import reliability


@dataclass(frozen=True, kw_only=True)
class SpCL(TrainedLabeler):
    """SpCL: a hybrid memory of clusters and single images, with a self-paced filter on the clusters."""

    k1: Count = 30
    k2: Count = 6
    eps: Radius = 0.6
    eps_gap: Fraction = 0.02
    min_samples: Count = 4
    kept_share: Fraction = 0.9
    """Of the first clustering. It fixes the independence threshold for the whole run."""
    temperature: Positive = 0.05
    momentum: Fraction = 0.2
    model: Architecture = Architecture(bn_group_size=16)
    sampler: Sampler = CrossCameraSampler(batch_size=64, instances=4)
    view: View = STANDARD_VIEW
    steps: ClassVar[int] = 400

    def __post_init__(self) -> None:
        if self.k2 > self.k1:
            raise ValueError(f"k2 ({self.k2}) cannot exceed k1 ({self.k1}).")
        if not self.eps_gap < self.eps < 1 - self.eps_gap:
            raise ValueError(f"eps ({self.eps}) plus or minus eps_gap ({self.eps_gap}) must lie between 0 and 1.")

    def train(self, stage: Stage, modality: Modality) -> Method:
        return stage.fit(SelfPacedContrast(self, stage.encoder(), stage.images(modality)))


class SelfPacedContrast(Method):
    def __init__(self, options: SpCL, encoder: Encoder, images: ImageSet) -> None:
        super().__init__(encoder, {"contrastive": 1.0})
        self.options, self.images = options, images
        self.memory = HybridMemory(
            len(images), encoder.width, temperature=options.temperature, momentum=options.momentum
        )
        self.threshold = nn.Buffer(torch.tensor(-1.0))
        """Negative until the first clustering that finds a cluster."""

    def start(self) -> None:
        self.memory.bank.copy_(embed(self.encoder, self.images, mirror=self.options.mirror))

    def relabel(self) -> None:
        options = self.options
        graph = jaccard_graph(self.memory.bank, k1=options.k1, k2=options.k2, eps=options.eps + options.eps_gap)
        scores = reliability(graph, eps=options.eps, eps_gap=options.eps_gap, min_samples=options.min_samples)
        if self.threshold < 0 and (threshold := scores.threshold(options.kept_share)) is not None:
            self.threshold.fill_(threshold)
        self.memory.labels.copy_(noise_as_singletons(scores.labels(float(self.threshold))))

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        self.relabel()
        labels = self.memory.labels.cpu()
        indices = self.options.sampler(labels, self.images.cameras, steps, rng)
        return {"target": Draw(self.images, self.options.view, indices, labels[indices])}

    def forward(self, batch: Batch) -> Output:
        target = batch["target"]
        features = F.normalize(self.encoder(**{self.images.modality: target.images}).embedding, dim=1)
        return Output({"contrastive": self.memory(features, target.indices)}, {"target": features})

    def update(self, batch: Batch, output: Output) -> None:
        self.memory.update(output.features["target"], batch["target"].indices)

    def finish(self) -> None:
        self.relabel()

    def labels(self) -> Mapping[Modality, Tensor]:
        return {self.images.modality: renumber(self.memory.labels)}
