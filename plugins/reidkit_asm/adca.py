"""ADCA: cross-modality memory aggregation."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from reidkit.augmentation import View
from reidkit.labels import cluster_count
from reidkit.methods import Handover, Needs
from reidkit.methods.cluster_contrast import TwoStreamTraining, two_stream_view
from reidkit.methods.two_stream import TwoStreamContrast
from reidkit.models import Architecture
from reidkit.options import Fraction
from reidkit.training import Plan, Stage
from reidkit.utils.arrays import row_blocks, widened

MODEL = replace(TwoStreamTraining.model, non_local=0)
AUGMENTED_VIEW = two_stream_view(jitter=False, channels="channel_exchange")


class ADCA(TwoStreamContrast):
    """ADCA: each epoch, a visible cluster's memory is pulled to the infrared one that its images vote for.

    A pair of images votes when its cosine reaches `vote_threshold`. For each pair of clusters that the votes join,
    the visible row becomes (1 - infrared_share) * visible + infrared_share * infrared (Yang et al., ACM MM 2022).
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(TwoStreamTraining):
        model: Architecture = MODEL
        augmented_view: View = AUGMENTED_VIEW
        vote_threshold: Annotated[float, Field(ge=-1, le=1)] = 0.5
        infrared_share: Fraction = 0.9

    needs = Needs(
        labeler_weights=True, relabels=True, self_training=TwoStreamTraining(model=MODEL, augmented_view=AUGMENTED_VIEW)
    )

    def __init__(self, options: Options, stage: Stage, handover: Handover) -> None:
        super().__init__(options, stage, handover)
        self.options = options
        self.partners = nn.Buffer(torch.full((len(self.modalities["infrared"].memory.bank),), -1))
        """The visible cluster that each infrared one was joined with."""

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        features, (visible, infrared) = self.relabel(), self.modalities.values()
        votes = count_votes(
            features["visible"], visible.labels, features["infrared"], infrared.labels, self.options.vote_threshold
        )
        rows, columns = greedy_pairs(votes).unbind(dim=1)
        bank = visible.memory.bank
        bank[rows] = bank[rows].lerp(infrared.memory.bank[columns], self.options.infrared_share)
        self.partners.fill_(-1)[columns] = rows
        return self.draw(self.labels(), steps, rng)

    def links(self) -> Tensor:
        return self.partners[self.modalities["infrared"].labels]


def count_votes(first: Tensor, first_labels: Tensor, second: Tensor, second_labels: Tensor, threshold: float) -> Tensor:
    """Count, for each pair of clusters, how many pairs of their images are at least this similar."""
    votes = first_labels.new_zeros(cluster_count(first_labels) + 1, cluster_count(second_labels) + 1)
    for stretch in row_blocks(*second.shape):
        columns = widened(second[stretch].to(votes.device))
        for block in row_blocks(len(first), max(len(columns), votes.shape[1])):
            close = (first[block].to(columns) @ columns.T >= threshold).int()
            by_cluster = close.new_zeros(len(close), votes.shape[1]).index_add_(1, second_labels[stretch] + 1, close)
            votes.index_add_(0, first_labels[block] + 1, by_cluster.long())
    return votes[1:, 1:]


def greedy_pairs(votes: Tensor) -> Tensor:
    """Return (row, column) pairs by falling count, with each row and column used at most once."""
    candidates = votes.nonzero()
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for row, column in candidates[votes[votes > 0].argsort(descending=True, stable=True)].tolist():
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return candidates.new_tensor(list(pairs.items())).view(-1, 2)
