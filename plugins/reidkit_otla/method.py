"""OTLA's training: its heads, its losses and its epoch."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.assigners import call_assigner
from reidkit.crossmodal import Handover
from reidkit.data import Modality
from reidkit.labels import cluster_count
from reidkit.models import neck, statistics_kept
from reidkit.samplers import Pairs
from reidkit.training import Batch, Draw, Method, Output, Plan, Stage
from reidkit_otla.alignment import prediction_alignment
from reidkit_otla.modality import ModalityClassifier, reversal_coefficient

if TYPE_CHECKING:
    from reidkit_otla.procedure import OTLA


class TransportTraining(Method):
    def __init__(self, options: "OTLA", stage: Stage, handover: Handover) -> None:
        weights = asdict(options.weights)
        if handover.assigner is None and handover.true_classes is None:
            weights |= {"infrared_identity": 0.0, "infrared_metric": 0.0}
        # Only the labels carry over from the labeler: the network starts afresh.
        super().__init__(stage.encoder(), weights)
        self.options, self.assigner, self.supervised = options, handover.assigner, handover.true_classes is not None
        self.visible, self.infrared = stage.images("visible"), stage.images("infrared")
        self.visible_labels = nn.Buffer(handover.labels["visible"].clone())
        self.infrared_labels = nn.Buffer(torch.full((len(self.infrared),), -1))
        if handover.true_classes is not None:
            self.infrared_labels.copy_(handover.true_classes)

        widths, classes = self.encoder.backbone.widths, cluster_count(self.visible_labels)
        self.level_necks = nn.ModuleList(neck(width, options.model.neck_deviation) for width in widths[:-1])
        self.classifier = nn.Linear(widths[-1], classes, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)
        shape = options.modality_classifier
        self.modality_classifier = ModalityClassifier(
            sum(widths),
            shape.hidden_width or sum(widths) // 2,
            classes if shape.outputs == "per_class" else 1,
            dropout=shape.dropout,
            batch_norm=shape.batch_norm,
        )
        self.favoured = nn.Buffer(torch.zeros(classes, dtype=torch.long))
        """How many infrared images each class would get with no assigner. It is only logged."""
        self.steps_taken = nn.Buffer(torch.tensor(0))
        self.log_probabilities = stage.loop.replayable(self._log_probabilities)

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        if self.assigner and self.options.order == "assign_first":
            self.assign(torch.empty(0, dtype=torch.long), rng)
        pairs = self.draw(steps, rng)
        if self.assigner and self.options.order == "draw_first":
            self.assign(pairs.infrared.flatten(), rng)
        return {
            "visible": Draw(self.visible, self.options.visible_view, pairs.visible, pairs.labels),
            "infrared": Draw(self.infrared, self.options.infrared_view, pairs.infrared, pairs.labels),
        }

    def draw(self, steps: int, rng: np.random.Generator) -> Pairs:
        sampler = self.options.sampler
        if not self.supervised and (self.infrared_labels < 0).all():
            return sampler.unpaired(self.visible_labels, len(self.infrared), steps, rng)
        return sampler(self.visible_labels, self.infrared_labels, steps, rng, cycled=not self.supervised)

    @torch.no_grad()
    def assign(self, drawn: Tensor, rng: np.random.Generator) -> None:
        """Score the drawn images and then all the others, augmented and in training mode, and relabel them."""
        assert self.assigner is not None
        count, size = len(self.infrared), self.options.sampler.batch_size
        # Shuffled, since file order follows identity, and batch statistics would pass that on.
        undrawn = rng.permutation(np.setdiff1d(np.arange(count), drawn.numpy()))
        filler = rng.integers(count, size=-len(undrawn) % size)
        indices = torch.cat([drawn, torch.from_numpy(undrawn), torch.from_numpy(filler)])
        scoring = Draw(self.infrared, self.options.infrared_view, indices.view(-1, size), indices.view(-1, size))
        with statistics_kept(self.encoder):
            scores = torch.cat([self.log_probabilities(part.images) for part in scoring.parts()])
        scores = log_mean_probabilities(scores, indices.to(scores.device), count)
        self.favoured.copy_(torch.bincount(scores.argmax(dim=1), minlength=len(self.favoured)))
        self.infrared_labels.copy_(call_assigner(self.assigner, scores))

    def _log_probabilities(self, images: Tensor) -> Tensor:
        return self.classifier(self.encoder(infrared=images).embedding).double().log_softmax(dim=1)

    def forward(self, batch: Batch) -> Output:
        options, visible, infrared = self.options, batch["visible"], batch["infrared"]
        features = self.encoder(visible.images, infrared.images, levels=True)
        visible_logits, infrared_logits = self.classifier(features.embedding).chunk(2)
        visible_pooled, infrared_pooled = features.pooled.chunk(2)
        visible_alignment, infrared_alignment = prediction_alignment(visible_logits, infrared_logits)

        levels = [norm(level) for norm, level in zip(self.level_necks, features.levels, strict=True)]
        reversal = reversal_coefficient((self.steps_taken + 1) * options.modality_classifier.reversal_rate)
        modality_logits = self.modality_classifier(torch.cat([*levels, features.embedding], dim=1), reversal)
        of_visible, of_infrared = modality_logits.chunk(2)
        losses = {
            "visible_identity": options.identity_loss(visible_logits, visible.labels),
            "visible_metric": options.metric_loss(visible_pooled, visible.labels),
            "infrared_identity": options.identity_loss(infrared_logits, infrared.labels),
            "infrared_metric": options.metric_loss(infrared_pooled, infrared.labels),
            "modality": -F.logsigmoid(torch.cat([of_visible, -of_infrared])).mean(),
            "visible_alignment": visible_alignment,
            "infrared_alignment": infrared_alignment,
        }
        return Output(losses, statistics={"reversal": reversal, "modality_logit": modality_logits.mean()})

    def update(self, batch: Batch, output: Output) -> None:
        self.steps_taken.add_(1)

    def labels(self) -> Mapping[Modality, Tensor]:
        return {"visible": self.visible_labels, "infrared": self.infrared_labels}

    def links(self) -> Tensor:
        return self.infrared_labels

    def notes(self) -> Mapping[str, list[int]]:
        if self.assigner is None:
            return {}
        assigned = torch.bincount(self.infrared_labels + 1, minlength=len(self.favoured) + 1)[1:]
        return {"class_sizes/assigned": assigned.tolist(), "class_sizes/most likely": self.favoured.tolist()}


def log_mean_probabilities(log_probabilities: Tensor, images: Tensor, count: int) -> Tensor:
    """For each image in range(count), the log of the mean of its rows' probabilities, with no underflow."""
    peaks = log_probabilities.new_full((count, log_probabilities.shape[1]), -torch.inf)
    peaks.scatter_reduce_(0, images[:, None].expand_as(log_probabilities), log_probabilities, "amax")
    totals = torch.zeros_like(peaks).index_add_(0, images, (log_probabilities - peaks[images]).exp())
    return peaks + (totals / torch.bincount(images, minlength=count)[:, None]).log()
