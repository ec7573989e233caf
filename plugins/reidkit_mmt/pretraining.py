"""MMT's first stage: supervised training on the source set."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from reidkit.data import Modality
from reidkit.labels import cluster_count
from reidkit.training import Batch, Draw, Method, Output, Plan, Stage
from reidkit_mmt.losses import soft_triplet

if TYPE_CHECKING:
    from reidkit_mmt.procedure import MMT


class SourceTraining(Method):
    def __init__(self, options: "MMT", stage: Stage, modality: Modality) -> None:
        super().__init__(stage.encoder(), {"identity": 1.0, "triplet": 1.0})
        assert stage.source is not None
        self.options, self.source, self.target = options, stage.source, stage.images(modality)
        self.classifier = nn.Linear(self.encoder.width, cluster_count(self.source.labels), bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        (images, labels), view = self.source, self.options.pretraining.view
        indices = self.options.sampler(labels, images.cameras, steps, rng)
        others = torch.from_numpy(np.resize(rng.permutation(len(self.target)), indices.shape))
        return {
            "source": Draw(images, view, indices, labels[indices]),
            "target": Draw(self.target, view, others, others),
        }

    def forward(self, batch: Batch) -> Output:
        features, labels = self.encoder(batch["source"].images), batch["source"].labels
        identity = self.options.identity_loss(self.classifier(features.embedding), labels)
        return Output({"identity": identity, "triplet": soft_triplet(features.pooled, labels)})

    def update(self, batch: Batch, output: Output) -> None:
        # With no loss: this only adapts the batch-norm statistics to the target.
        self.encoder(**{self.target.modality: batch["target"].images})

    def labels(self) -> Mapping[Modality, Tensor]:
        return {}
