"""MMT's second stage: each student learns from the clusters and from the other student's teacher."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.data import ImageSet, Modality
from reidkit.inference import embed
from reidkit.labels import centroids, renumber, require_clusters
from reidkit.models import Encoder
from reidkit.samplers import draw_images
from reidkit.training import Batch, Draw, Method, Output, Plan, Term, Terms
from reidkit_mmt.losses import soft_cross_entropy, soft_triplet
from reidkit_mmt.radius import radius_from_share

if TYPE_CHECKING:
    from reidkit_mmt.procedure import MMT

VIEWS = ("first", "second")


class MutualTeaching(Method):
    """Trains two students, each on pseudo-labels and on the other's mean teacher (Ge et al., ICLR 2020).

    The first teacher is the method's encoder. Teachers stay in training mode, and keep their own statistics.
    """

    restarts_optimizer = True

    def __init__(self, options: "MMT", students: Sequence[Encoder], images: ImageSet) -> None:
        teachers = [copy.deepcopy(student).requires_grad_(False) for student in students]
        terms: Terms = {
            "identity": Term(options.identity_loss, 1 - options.soft_identity),
            "soft_identity": options.soft_identity,
            "triplet": 1 - options.soft_triplet,
            "soft_triplet": options.soft_triplet,
        }
        super().__init__(teachers[0], terms)
        self.options, self.images = options, images
        self.students, self.teachers = tuple(students), tuple(teachers)
        self.others = nn.ModuleList([*students, teachers[1]])
        # Every cluster has at least two images, which bounds their number.
        self.class_count = capacity = len(images) // 2
        self.classifiers = nn.Parameter(torch.zeros(2, capacity, self.encoder.width))
        self.teacher_classifiers = nn.Buffer(torch.zeros_like(self.classifiers))
        self.active = nn.Buffer(torch.zeros(capacity, dtype=torch.bool))
        self.clusters = nn.Buffer(torch.full((len(images),), -1))
        self.eps = nn.Buffer(torch.tensor(options.eps or 0.0, dtype=torch.float64))
        self.steps_taken = nn.Buffer(torch.tensor(0))

    @torch.no_grad()
    def relabel(self) -> None:
        options = self.options
        first, second = (embed(teacher, self.images, mirror=options.mirror) for teacher in self.teachers)
        features = F.normalize(first + second, dim=1)
        if self.eps == 0:
            search: dict[str, Any] = {"k1": options.k1, "k2": options.k2, "neighbours": options.neighbours}
            self.eps.fill_(min(0.99, radius_from_share(features, options.pair_share, **search)))
        labels = options.clusters(features, float(self.eps))
        count = require_clusters(self.clusters.copy_(renumber(labels)), self.images.modality)
        self.active.zero_()[:count] = True
        self.classifiers.zero_()[:, :count] = centroids(features, self.clusters)
        self.teacher_classifiers.copy_(self.classifiers)

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        self.relabel()
        labels = self.clusters.cpu()
        indices = draw_images(self.options.sampler, labels, self.images.cameras, steps, rng)
        return {view: Draw(self.images, self.options.view, indices, labels[indices]) for view in VIEWS}

    def run(self, networks: Sequence[Encoder], classifiers: Tensor, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Each network's logits and pooled features for its own view."""
        outputs = []
        for network, classifier, view in zip(networks, classifiers.unbind(), VIEWS, strict=True):
            features = network(**{self.images.modality: batch[view].images})
            outputs.append(((features.embedding @ classifier.T).masked_fill(~self.active, -torch.inf), features.pooled))
        return outputs

    def forward(self, batch: Batch) -> Output:
        labels, terms = batch["first"].labels, []
        students = self.run(self.students, self.classifiers, batch)
        with torch.no_grad():
            teachers = self.run(self.teachers, self.teacher_classifiers, batch)
        for (logits, pooled), (teacher_logits, teacher_pooled) in zip(students, teachers[::-1], strict=True):
            terms.append(
                {
                    "identity": self.terms["identity"](logits, labels),
                    "soft_identity": soft_cross_entropy(logits, teacher_logits),
                    "triplet": soft_triplet(pooled, labels),
                    "soft_triplet": soft_triplet(pooled, labels, teacher_pooled),
                }
            )
        return Output({name: terms[0][name] + terms[1][name] for name in terms[0]})

    def update(self, batch: Batch, output: Output) -> None:
        newest = (1 / (self.steps_taken + 1)).clamp(min=1 - self.options.teacher_momentum)
        averages = [self.teacher_classifiers, *(value for each in self.teachers for value in each.parameters())]
        values: list[Tensor] = [self.classifiers, *(value for each in self.students for value in each.parameters())]
        torch._foreach_add_(averages, torch._foreach_mul(torch._foreach_sub(values, averages), newest))
        self.steps_taken.add_(1)

    def finish(self) -> None:
        self.relabel()

    def labels(self) -> Mapping[Modality, Tensor]:
        return {self.images.modality: self.clusters}

    def notes(self) -> Mapping[str, float]:
        return {"eps": float(self.eps)}
