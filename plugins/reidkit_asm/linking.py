"""What PGM and ASM share: each cluster gets a counterpart in the other modality."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from reidkit.assigners import call_assigner, needs_augmented_scores
from reidkit.augmentation import Named, Normalize, View
from reidkit.crossmodal import Handover
from reidkit.data import MODALITIES, Modality
from reidkit.inference import embed
from reidkit.labeling import Labeler
from reidkit.labels import centroids, cluster_count, commonest
from reidkit.methods.cluster_contrast import MemoryOptions, TwoStreamTraining, two_stream_view
from reidkit.methods.two_stream import TwoStreamContrast, TwoStreamMethod
from reidkit.training import Stage

OTHER: dict[Modality, Modality] = {"visible": "infrared", "infrared": "visible"}


@dataclass(frozen=True, kw_only=True)
class Linking(TwoStreamMethod):
    matching_view: View = (Normalize(), Named("channel_exchange"))
    """How visible images are seen for the augmented centroids."""

    augmented_scores: ClassVar[bool] = True
    self_training: ClassVar[TwoStreamTraining] = TwoStreamTraining(
        memory=MemoryOptions(momentum=0.2), infrared_view=two_stream_view(jitter=True, channels="adaptive_gray")
    )


class LinkedContrast(TwoStreamContrast):
    def __init__(
        self, options: Linking, stage: Stage, handover: Handover, labeler: Labeler, weights: Mapping[str, float]
    ) -> None:
        super().__init__(options, stage, handover, labeler, weights)
        self.matching_view, self.assigner = options.matching_view, handover.assigner
        self.true_classes = handover.true_classes
        capacity = max(len(stream.memory.bank) for stream in self.modalities.values())
        self.matches = nn.Buffer(torch.full((2, capacity), -1))
        """For each modality and cluster, its match in the other or -1. The last entry serves label -1."""

    def counterparts(self, modality: Modality) -> Tensor:
        return self.matches[MODALITIES.index(modality)]

    def augmented_features(self) -> Tensor:
        images, mirror = self.modalities["visible"].images, self.training_options.mirror
        return embed(self.encoder, images, mirror=mirror, view=self.matching_view)

    def link(self, augmented: Tensor | None = None) -> None:
        """Match the clusters in the freshly built memories."""
        visible, infrared = (self.modalities[modality].labels for modality in MODALITIES)
        if self.true_classes is not None:
            classes = self.true_classes.to(infrared.device)
            maps = (
                commonest(infrared, classes, cluster_count(visible)),
                commonest(classes, infrared, cluster_count(infrared)),
            )
        elif self.assigner is not None:
            rows = [each.memory.bank[each.memory.active] for each in self.modalities.values()]
            scores = [rows[1] @ rows[0].T]
            if needs_augmented_scores(self.assigner):
                scores.append(
                    rows[1] @ centroids(self.augmented_features() if augmented is None else augmented, visible).T
                )
            maps = call_assigner(self.assigner, *(each.T for each in scores)), call_assigner(self.assigner, *scores)
        else:
            return
        for row, targets in zip(self.matches.fill_(-1), maps, strict=True):
            row[: len(targets)] = targets

    def links(self) -> Tensor:
        return self.counterparts("infrared")[self.modalities["infrared"].labels]


def matched_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Mean cross-entropy, to which a sample with no match adds zero."""
    return nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="sum") / len(targets)
