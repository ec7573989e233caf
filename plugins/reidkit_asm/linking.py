"""What PGM and ASM share: each cluster gets a counterpart in the other modality."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from reidkit.assigners import Assigner, Assignment, Items, call_assigner, cosine_scores, needs_augmented_scores
from reidkit.augmentation import Named, Normalize, View
from reidkit.data import MODALITIES, Modality
from reidkit.labeling import Labeler
from reidkit.labels import cluster_count, commonest, unit_means
from reidkit.methods import Handover
from reidkit.methods.cluster_contrast import MemoryOptions, TwoStreamTraining, two_stream_view
from reidkit.methods.features import training_features
from reidkit.methods.two_stream import TwoStreamContrast
from reidkit.training import Stage

OTHER: dict[Modality, Modality] = {"visible": "infrared", "infrared": "visible"}
MATCHING_VIEW: View = (Normalize(), Named("channel_exchange"))
FIRST_STAGE = TwoStreamTraining(
    memory=MemoryOptions(momentum=0.2), infrared_view=two_stream_view(jitter=True, channels="adaptive_gray")
)


class LinkedContrast(TwoStreamContrast):
    """Dual contrastive learning in which the assigner matches the clusters of the two modalities."""

    needs = replace(TwoStreamContrast.needs, augmented_scores=True, self_training=FIRST_STAGE)

    def __init__(
        self, options: TwoStreamTraining, stage: Stage, handover: Handover, labeler: Labeler, matching_view: View
    ) -> None:
        super().__init__(options, stage, handover, labeler)
        self.matching_view, self.assigner = matching_view, handover.assigner
        self.true_classes = handover.true_classes
        capacity = max(len(stream.memory.bank) for stream in self.modalities.values())
        self.matches = nn.Buffer(torch.full((2, capacity), -1))
        """For each modality and cluster, its match in the other or -1. The last entry serves label -1."""

    def counterparts(self, modality: Modality) -> Tensor:
        return self.matches[MODALITIES.index(modality)]

    def augmented_features(self) -> Tensor:
        images, mirror = self.modalities["visible"].images, self.training_options.mirror
        return training_features(self.encoder, images, mirror=mirror, view=self.matching_view)

    def link(self, augmented: Tensor | None = None) -> list[Assignment]:
        """Match the clusters in the freshly built memories: first the visible ones, and then the infrared ones."""
        visible, infrared = (self.modalities[modality].labels for modality in MODALITIES)
        if self.true_classes is not None:
            classes = self.true_classes.to(infrared.device)
            assignments = [
                Assignment(commonest(infrared, classes, cluster_count(visible))),
                Assignment(commonest(classes, infrared, cluster_count(infrared))),
            ]
        elif self.assigner is not None:
            assignments = self._assign(self.assigner, augmented)
        else:
            return []
        for row, (targets, _) in zip(self.matches.fill_(-1), assignments, strict=True):
            row[: len(targets)] = targets
        return assignments

    def _assign(self, assigner: Assigner, augmented: Tensor | None) -> list[Assignment]:
        rows = [each.memory.bank[each.memory.active] for each in self.modalities.values()]
        scores = [cosine_scores(rows[1], rows[0])]
        if needs_augmented_scores(assigner):
            augmented = self.augmented_features() if augmented is None else augmented
            scores.append(cosine_scores(rows[1], unit_means(augmented, self.modalities["visible"].labels)))
        visible, infrared = map(self._items, MODALITIES, rows)
        return [
            call_assigner(assigner, *(each.T for each in scores), rows=visible, columns=infrared),
            call_assigner(assigner, *scores, rows=infrared, columns=visible),
        ]

    def _items(self, modality: Modality, centres: Tensor) -> Items:
        own, cameras = self.modalities[modality], [each.images.cameras for each in self.modalities.values()]
        # The centroids are at hand, so no column of the features has to be read again.
        items = Items.of(
            centres.new_empty(len(own.labels), 0), own.labels, own.images.cameras, torch.cat(cameras), modality
        )
        return items._replace(features=centres)

    def links(self) -> Tensor:
        return self.counterparts("infrared")[self.modalities["infrared"].labels]


def matched_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy, to which a sample with no match adds zero."""
    return nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="sum") / len(targets)
