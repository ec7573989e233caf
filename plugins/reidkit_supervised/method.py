"""The baseline's training. The defaults are those of the authors' ICCV21_CAJ code, but for AGW's triplet loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from reidkit.augmentation import Flip, Named, Normalize, PadCrop, View
from reidkit.data import Modality
from reidkit.data.decoding import Interpolation
from reidkit.errors import UsageError
from reidkit.labels import cluster_count
from reidkit.losses import CrossEntropy
from reidkit.methods import Classifier, Handover, Needs
from reidkit.models import Architecture
from reidkit.optim import SGD, Optimizer
from reidkit.options import Size
from reidkit.samplers import PairedSampler, Sampler, batch_size_of, draw_pairs
from reidkit.training import Batch, Draw, Labelled, Method, Output, Plan, Procedure, Stage, Term, Terms
from reidkit_supervised.triplet import WeightedTriplet

VIEW: View = (PadCrop(), Flip(), Normalize(), Named("channel_erase"))


class Supervised(Method):
    """The supervised baseline: AGW's two-stream network, trained with channel augmentation (Ye et al., ICCV 2021).

    A batch holds each visible image twice, as it is and with one channel copied into all three, and infrared images
    of the same people. The terms `identity` and `metric` are each computed over the three parts together.
    """

    needs = Needs(labeler="truth", assigner="truth")

    @dataclass(frozen=True, kw_only=True)
    class Options(Procedure):
        size: Size = (288, 144)
        interpolation: Interpolation = "lanczos"
        mirror: bool = True
        model: Architecture = Architecture(pooling="gem", neck_deviation=0.01, two_stems=True, non_local=1)
        optimizer: Optimizer = SGD(lr=0.1, backbone_factor=0.1, warmup_epochs=10, milestones=(20, 50))
        sampler: Sampler = PairedSampler(classes=8, instances=4)
        view: View = VIEW
        augmented_view: View = (*VIEW, Named("channel_exchange"))
        infrared_view: View = (*VIEW, Named("adaptive_gray"))

        epochs: ClassVar[int] = 100
        steps: ClassVar[None] = None

        def loss_terms(self) -> Terms:
            return {"identity": Term(CrossEntropy()), "metric": Term(WeightedTriplet())}

    def __init__(self, options: Options, stage: Stage, handover: Handover) -> None:
        if handover.true_classes is None:
            raise UsageError("The method 'supervised' needs the infrared images' identities. Set assigner.name=truth.")
        super().__init__(stage.encoder(), options.loss_terms())
        self.options, self.visible, self.infrared = options, stage.images("visible"), stage.images("infrared")
        self.visible_labels, self.infrared_labels = handover.labels["visible"], handover.true_classes
        self.class_count = cluster_count(self.visible_labels)
        self.classifier = Classifier(self.encoder.width, self.class_count)
        batch_size = batch_size_of(options.sampler, self.visible_labels, self.visible.cameras)
        self.default_steps = max(len(self.visible), len(self.infrared)) // batch_size + 1

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        sampler, cameras = self.options.sampler, self.visible.cameras
        pairs = draw_pairs(sampler, self.visible_labels, cameras, self.infrared_labels, steps, rng, cycled=False)
        return {
            "visible": Draw(self.visible, self.options.view, pairs.visible, pairs.labels),
            "augmented": Draw(self.visible, self.options.augmented_view, pairs.visible, pairs.labels),
            "infrared": Draw(self.infrared, self.options.infrared_view, pairs.infrared, pairs.labels),
        }

    def forward(self, batch: Batch) -> Output:
        visible, augmented, infrared = batch["visible"], batch["augmented"], batch["infrared"]
        features = self.encoder(torch.cat([visible.images, augmented.images]), infrared.images)
        labels = torch.cat([visible.labels, augmented.labels, infrared.labels])
        losses = Classifier.losses(self.terms, self.classifier(features.embedding), features.pooled, labels)
        return Output(losses, {"all": Labelled(features.embedding, labels)})

    def embeddings(self, batch: Batch, output: Output) -> Mapping[str, Labelled]:
        return output.features

    def labels(self) -> Mapping[Modality, Tensor]:
        return {"visible": self.visible_labels, "infrared": self.infrared_labels}

    def links(self) -> Tensor:
        return self.infrared_labels
