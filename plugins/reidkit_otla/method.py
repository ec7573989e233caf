"""OTLA's training: its heads, its losses and its epoch."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.assigners import Items, call_assigner, is_soft, needs_features
from reidkit.data import Modality
from reidkit.inference import embed
from reidkit.labels import cluster_count
from reidkit.methods import Classifier, Handover, Needs
from reidkit.models import neck, statistics_kept
from reidkit.samplers import PairedSampler, Pairs, batch_size_of, draw_images, draw_pairs
from reidkit.training import Batch, Draw, Labelled, Method, Output, Plan, Stage, Term
from reidkit_otla.alignment import prediction_alignment
from reidkit_otla.modality import ModalityClassifier, reversal_coefficient
from reidkit_otla.options import OtlaOptions


class OTLA(Method):
    """OTLA: a classifier of the visible classes, to which infrared images are assigned each epoch.

    Each modality has an identity term and a metric term. An adversarial modality classifier and two terms that align
    the predictions close the gap between them (Wang et al., ECCV 2022).
    """

    Options = OtlaOptions
    needs = Needs(assigner="ot")

    def __init__(self, options: OtlaOptions, stage: Stage, handover: Handover) -> None:
        # Only the labels carry over from the labeler: the network starts afresh.
        super().__init__(stage.encoder(), options.loss_terms())
        self.options, self.assigner, self.supervised = options, handover.assigner, handover.true_classes is not None
        self.visible, self.infrared = stage.images("visible"), stage.images("infrared")
        self.visible_labels = nn.Buffer(handover.labels["visible"].clone())
        self.infrared_labels = nn.Buffer(torch.full((len(self.infrared),), -1))
        if handover.true_classes is not None:
            self.infrared_labels.copy_(handover.true_classes)

        self.batch_size = batch_size_of(options.sampler, self.visible_labels, self.visible.cameras)
        images = max(int((self.visible_labels >= 0).sum()), len(self.infrared))
        self.default_steps = options.passes * images // self.batch_size + 1

        widths = (*self.encoder.backbone.widths[:-1], self.encoder.width)
        self.class_count = classes = cluster_count(self.visible_labels)
        self.level_necks = nn.ModuleList(neck(width, options.model.neck_deviation) for width in widths[:-1])
        self.classifier = Classifier(self.encoder.width, classes)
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
        self.paired = nn.Buffer(torch.tensor(False), persistent=False)
        """Whether this epoch's infrared images were drawn by class."""
        self.soft = is_soft(self.assigner)
        if self.soft:
            self.shares, self.drawn_shares = (nn.Buffer(torch.zeros(len(self.infrared), classes)) for _ in range(2))
            """The newest soft targets, and those under which this epoch was drawn."""
        self.log_probabilities = stage.loop.replayable(self._log_probabilities)

    def configure(self, changes: Mapping[str, Term], images: int) -> None:
        if self.assigner is None and not self.supervised:
            # No infrared image has a class, whatever the config says of these terms.
            idle = ("infrared_identity", "infrared_metric")
            changes = {**changes, **{name: changes.get(name, Term())._replace(weight=0.0) for name in idle}}
        super().configure(changes, images)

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
        sampler, labels, cameras = self.options.sampler, self.visible_labels, self.visible.cameras
        if self.soft:
            self.drawn_shares.copy_(self.shares)
        self.paired.fill_(self.supervised or bool((self.infrared_labels >= 0).any()))
        if self.paired:
            return draw_pairs(sampler, labels, cameras, self.infrared_labels, steps, rng, cycled=not self.supervised)
        if isinstance(sampler, PairedSampler):
            return sampler.unpaired(labels, len(self.infrared), steps, rng)
        visible = draw_images(sampler, labels, cameras, steps, rng)
        infrared = np.resize(rng.permutation(len(self.infrared)), visible.shape)
        return Pairs(visible, torch.from_numpy(infrared), labels.cpu()[visible])

    @torch.no_grad()
    def assign(self, drawn: Tensor, rng: np.random.Generator) -> None:
        """Score the drawn images and then all the others, augmented and in training mode, and relabel them."""
        assert self.assigner is not None
        count, size = len(self.infrared), self.batch_size
        # Shuffled, since file order follows identity, and batch statistics would pass that on.
        undrawn = rng.permutation(np.setdiff1d(np.arange(count), drawn.numpy()))
        filler = rng.integers(count, size=-len(undrawn) % size)
        indices = torch.cat([drawn, torch.from_numpy(undrawn), torch.from_numpy(filler)])
        scoring = Draw(self.infrared, self.options.infrared_view, indices.view(-1, size), indices.view(-1, size))
        with statistics_kept(self.encoder):
            scores = torch.cat([self.log_probabilities(part.images) for part in scoring.parts()])
        scores = log_mean_probabilities(scores, indices.to(scores.device), count)
        self.favoured.copy_(torch.bincount(scores.argmax(dim=1), minlength=len(self.favoured)))
        targets, shares = call_assigner(
            self.assigner, scores, **(self.items() if needs_features(self.assigner) else {})
        )
        self.infrared_labels.copy_(targets)
        if shares is not None:
            self.shares.copy_(shares)

    def items(self) -> dict[str, Items]:
        """Describe the infrared images and the visible classes, at the cost of embedding both modalities."""
        cameras, each_alone = torch.cat([self.visible.cameras, self.infrared.cameras]), torch.arange(len(self.infrared))
        sides = {"rows": (self.infrared, each_alone), "columns": (self.visible, self.visible_labels)}
        return {
            side: Items.of(
                embed(self.encoder, images, mirror=self.options.mirror),
                labels,
                images.cameras,
                cameras,
                images.modality,
            )
            for side, (images, labels) in sides.items()
        }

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
        shares = None
        if self.soft:
            slots = (infrared.labels[:, None] == torch.arange(self.shares.shape[1], device=self.shares.device)).float()
            shares = self.drawn_shares[infrared.indices].where(self.paired, slots)
        losses = {
            **Classifier.losses(self.terms, visible_logits, visible_pooled, visible.labels, "visible_"),
            **Classifier.losses(self.terms, infrared_logits, infrared_pooled, infrared.labels, "infrared_", shares),
            "modality": -F.logsigmoid(torch.cat([of_visible, -of_infrared])).mean(),
            "visible_alignment": visible_alignment,
            "infrared_alignment": infrared_alignment,
        }
        statistics = {"reversal": reversal, "modality_logit": modality_logits.mean()}
        return Output(losses, {"embedding": features.embedding}, statistics)

    def embeddings(self, batch: Batch, output: Output) -> Mapping[str, Labelled]:
        """Both modalities are one group. While no infrared image has a class, the visible ones take their places."""
        visible, infrared = output.features["embedding"].chunk(2)
        features = torch.cat([visible, infrared.where(self.paired, visible)])
        return {"both": Labelled(features, batch["visible"].labels.repeat(2))}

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
