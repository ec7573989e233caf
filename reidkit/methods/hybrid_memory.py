"""Training against a hybrid memory, with or without a source set. SpCL and HCD differ in how they relabel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.augmentation import STANDARD_VIEW, View
from reidkit.data import Modality
from reidkit.inference import embed
from reidkit.labeling.clusterers import DbscanOptions
from reidkit.labels import centroids, cluster_count, outliers_as_singletons, renumber
from reidkit.memories import HybridMemory
from reidkit.models import Architecture
from reidkit.options import Fraction, Positive
from reidkit.samplers import CrossCameraSampler, Sampler, draw_images
from reidkit.training import Batch, Draw, Method, Output, Plan, Stage, TrainedLabeler


@dataclass(frozen=True, kw_only=True)
class HybridTraining(TrainedLabeler, DbscanOptions):
    """The options of `HybridContrast`, with the defaults of SpCL (Ge et al., NeurIPS 2020)."""

    temperature: Positive = 0.05
    momentum: Fraction = 0.2
    model: Architecture = Architecture(bn_group_size=16)
    sampler: Sampler = CrossCameraSampler(batch_size=64, instances=4)
    view: View = STANDARD_VIEW
    steps: ClassVar[int] = 400

    def check_source(self, given: bool) -> None:
        """A source set is optional."""


class HybridContrast(Method):
    """Contrasts images against a memory with a row for each source class, and then one for each target image."""

    def __init__(self, options: HybridTraining, stage: Stage, modality: Modality) -> None:
        super().__init__(stage.encoder(), {"target": 1.0, "source": 1.0})
        self.options, self.images, self.source = options, stage.images(modality), stage.source
        self.classes = cluster_count(self.source.labels) if self.source else 0
        self.memory = HybridMemory(
            self.classes + len(self.images),
            self.encoder.width,
            temperature=options.temperature,
            momentum=options.momentum,
        )
        if self.source:
            self.encoder.add_source_norms()

    @property
    def target_rows(self) -> Tensor:
        return self.memory.bank[self.classes :]

    def start(self) -> None:
        self.target_rows.copy_(embed(self.encoder, self.images, mirror=self.options.mirror))
        if self.source:
            features = embed(self.encoder, self.source.images, mirror=self.options.mirror)
            self.memory.bank[: self.classes] = centroids(features, self.source.labels.to(features.device))

    def set_clusters(self, labels: Tensor) -> None:
        """Label the target rows. Each one left out stands alone."""
        self.memory.labels[self.classes :] = self.classes + outliers_as_singletons(labels)

    def draw(self, sampler: Sampler, steps: int, rng: np.random.Generator) -> Plan:
        """Plan the batches. Each part's labels are its memory rows."""
        indices = draw_images(sampler, self.memory.labels[self.classes :], self.images.cameras, steps, rng)
        plan = {"target": Draw(self.images, self.options.view, indices, self.classes + indices)}
        if self.source:
            images, labels = self.source
            indices = draw_images(self.options.sampler, labels, images.cameras, steps, rng)
            plan["source"] = Draw(images, self.options.view, indices, labels[indices])
        return plan

    def forward(self, batch: Batch) -> Output:
        embeddings = {"target": self.encoder(**{self.images.modality: batch["target"].images}).embedding}
        if self.source:
            embeddings["source"] = self.encoder(batch["source"].images, source=True).embedding
        features = {domain: F.normalize(each, dim=1) for domain, each in embeddings.items()}
        return Output({domain: self.memory(each, batch[domain].labels) for domain, each in features.items()}, features)

    def update(self, batch: Batch, output: Output) -> None:
        rows = torch.cat([batch[domain].labels for domain in output.features])
        self.memory.update(torch.cat(list(output.features.values())), rows)

    def labels(self) -> Mapping[Modality, Tensor]:
        return {self.images.modality: renumber(self.memory.labels[self.classes :])}
