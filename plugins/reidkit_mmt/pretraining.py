"""MMT's first stage: supervised training on the source set."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from reidkit.data import Modality
from reidkit.labels import cluster_count
from reidkit.methods import Classifier
from reidkit.samplers import draw_images
from reidkit.training import Batch, Draw, Method, Output, Plan, Stage, Term
from reidkit_mmt.losses import soft_triplet

if TYPE_CHECKING:
    from reidkit_mmt.procedure import MMT


class SourceTraining(Method):
    """Trains one network on the source set's identities, with a cross-entropy and a softmax triplet loss."""

    def __init__(self, options: "MMT", stage: Stage, modality: Modality) -> None:
        super().__init__(stage.encoder(), {"identity": Term(options.identity_loss), "metric": Term(soft_triplet)})
        assert stage.source is not None
        self.options, self.source, self.target = options, stage.source, stage.images(modality)
        self.class_count = cluster_count(self.source.labels)
        self.classifier = Classifier(self.encoder.width, self.class_count)

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        (images, labels), view = self.source, self.options.pretraining.view
        indices = draw_images(self.options.sampler, labels, images.cameras, steps, rng)
        others = torch.from_numpy(np.resize(rng.permutation(len(self.target)), indices.shape))
        return {
            "source": Draw(images, view, indices, labels[indices]),
            "target": Draw(self.target, view, others, others),
        }

    def forward(self, batch: Batch) -> Output:
        features, labels = self.encoder(batch["source"].images), batch["source"].labels
        return Output(Classifier.losses(self.terms, self.classifier(features.embedding), features.pooled, labels))

    def update(self, batch: Batch, output: Output) -> None:
        # With no loss: this only adapts the batch-norm statistics to the target.
        self.encoder(**{self.target.modality: batch["target"].images})
