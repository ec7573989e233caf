"""HCD's edits of two label banks after each step: sub-clusters, nested in clusters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from reidkit.clustering.density import linked_components
from reidkit.options import Count, Fraction, Weight
from reidkit_hcd.propagation import mutual, propagate


@dataclass(frozen=True)
class Dynamics:
    """Online pseudo-label generation by hierarchical cluster dynamics (Zheng et al., ICCV 2021).

    `update` takes the (N, width) memory bank with its (N,) sub-clusters and clusters. By label propagation among each
    batch row's neighbours, it attaches the row to a group, splits that group, and merges it with others.
    """

    window: Count = 64
    attach_neighbours: Count = 20
    group_neighbours: Count = 30
    """Splitting and merging look at this many neighbours."""
    least_similarity: Fraction = 0.45
    least_flow: Weight = 0.25
    """How much propagation must reach a node for it to be joined."""
    split_above: Count = 4
    anchors: Count = 8
    anchor_similarity: tuple[Fraction, Fraction] = (0.4, 0.8)
    split_affinity: Literal["released", "masked"] = "released"
    """The released code exponentiates twice for sub-clusters, and weights masked pairs. `masked` does neither."""

    def update(
        self, bank: Tensor, subclusters: Tensor, clusters: Tensor, rows: Tensor, sources: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Both banks after editing around the batch's `rows`. The first `sources` rows always stand alone."""
        batch = Windows(self, bank, rows.new_tensor(list(dict.fromkeys(rows.tolist()))))
        subclusters, clusters = (self._attach(labels, batch, sources) for labels in (subclusters, clusters))
        alone = torch.arange(len(bank), device=bank.device)
        subclusters = self._split_each(subclusters, alone, batch, fewest=2, shape=torch.exp)
        subclusters = self._merge(subclusters, batch, clusters[batch.members] == clusters[batch.rows, None])
        clusters = self._split_each(clusters, subclusters, batch, fewest=3, shape=torch.clone)
        return subclusters, self._merge(clusters, batch, batch.members >= sources)

    def _attach(self, labels: Tensor, batch: "Windows", sources: int) -> Tensor:
        position, flow = batch.best
        detached = labels.index_put((batch.rows,), len(labels) + torch.arange(len(batch.rows), device=labels.device))
        joins = (position < self.attach_neighbours) & (flow > self.least_flow) & (batch.best_rows >= sources)
        return _fuse(detached, batch.rows[joins], batch.best_rows[joins])

    def _split_each(
        self, labels: Tensor, parts: Tensor, batch: "Windows", fewest: int, shape: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Split the group of each batch row in turn. Each of the `parts` moves as a whole."""
        labels, fresh, waiting = labels.clone(), int(labels.max()) + 1, torch.arange(len(batch.rows))
        while len(waiting):
            # Different groups do not affect each other, so each wave takes the first waiting row of every group.
            current = labels[batch.rows[waiting]].cpu().numpy()
            names, firsts, groups = map(torch.from_numpy, np.unique(current, return_index=True, return_inverse=True))
            names = names.to(labels.device)
            members = torch.isin(labels, names).nonzero()[:, 0]
            owners = torch.searchsorted(names, labels[members])
            anchors = self._anchors_of(batch.bank[members], owners, parts[members], fewest, shape)
            moved, turns = anchors >= 0, waiting[firsts].to(labels.device)
            labels[members[moved]] = (fresh + self.anchors * turns[owners] + anchors)[moved]
            # A group that did not split would not for its later rows either.
            again = torch.isin(groups, owners[moved].unique().cpu()).index_fill_(0, firsts, False)
            waiting = waiting[again]
        return labels

    def _anchors_of(
        self, vectors: Tensor, owners: Tensor, parts: Tensor, fewest: int, shape: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Each vector's anchor within its owner, or -1 where that owner stays whole."""
        nodes, means = _means(vectors, owners * (parts.max() + 1) + parts)
        counts = torch.bincount(torch.zeros_like(means[:, 0], dtype=torch.long).index_put_((nodes,), owners))
        starts, anchors = counts.cumsum(0) - counts, nodes.new_full((len(means),), -1)
        eligible = (torch.bincount(owners) > self.split_above) & (counts >= fewest)
        # Groups within a factor of two in size are padded to one, so that a huge group does not inflate the rest.
        scales = counts.log2().ceil()
        for scale in scales[eligible].unique().tolist():
            chosen = (eligible & (scales == scale)).nonzero()[:, 0]
            places = torch.arange(int(counts[chosen].max()), device=nodes.device)
            real = places < counts[chosen, None]
            rows = starts[chosen, None] + places * real
            padded = means[rows] * real[..., None]
            anchors[rows[real]] = self.split(padded @ padded.mT, real, shape)[real]
        return anchors[nodes]

    def split(self, similarity: Tensor, real: Tensor, shape: Callable[[Tensor], Tensor]) -> Tensor:
        """For a batch of graphs, each node's anchor among the density peaks, or -1 where there is only one peak."""
        pairs = real[:, :, None] & real[:, None]
        density = similarity.sum(dim=2).masked_fill(~real, -torch.inf)
        to_denser = similarity.where(pairs & (density[:, None] > density[:, :, None]), -torch.inf).amax(dim=2)
        low, high = self.anchor_similarity
        standing = to_denser.where((to_denser > low) & (to_denser < high), -torch.inf)
        values, peaks = standing.scatter(1, density.argmax(1, keepdim=True), torch.inf).sort(
            descending=True, stable=True
        )
        peaks, is_peak = peaks[:, : self.anchors], values[:, : self.anchors] > -torch.inf
        anchors, splits = torch.full_like(density, -1, dtype=torch.long), is_peak.sum(dim=1) > 1
        if splits.any():
            similarity, pairs = similarity[splits], pairs[splits]
            mask = mutual(similarity.where(pairs, -torch.inf), self.group_neighbours)
            if self.split_affinity == "released":
                affinity = pairs * torch.exp(2 * mask * shape(similarity) - 2)
            else:
                affinity = pairs * mask * torch.exp(2 * similarity - 2)
            affinity.diagonal(dim1=1, dim2=2).zero_()
            anchors[splits] = propagate(affinity, peaks[splits]).where(is_peak[splits, None], -torch.inf).argmax(dim=2)
        return anchors

    def _merge(self, labels: Tensor, batch: "Windows", eligible: Tensor) -> Tensor:
        """Every batch row proposes labels from its window, all from the same state."""
        seen = labels[batch.members]
        repeats = (seen[:, :, None] == seen[:, None, 1:]).tril(diagonal=-2).any(dim=2)
        involved = torch.isin(labels, seen)
        _, means = _means(batch.bank[involved], labels[involved])
        vectors = means[seen.unique(return_inverse=True)[1]]
        vectors[:, 0] = batch.bank[batch.rows]
        affinity = torch.exp(2 * vectors @ vectors.mT - 2)
        affinity.diagonal(dim1=1, dim2=2).fill_(1)
        # A position whose label came earlier is no node, so it is cut off from the graph.
        affinity *= batch.edges(self.group_neighbours) & ~repeats[:, :, None] & ~repeats[:, None, :]
        proposed = eligible & (propagate(affinity)[..., 0] > self.least_flow)
        proposed[:, 0] = True
        proposed &= (proposed & (seen == labels[batch.best_rows, None])).any(dim=1, keepdim=True)
        return _fuse(labels, batch.rows[:, None].expand_as(seen)[proposed], batch.members[proposed])


class Windows:
    """The nearest memory rows of each distinct batch row, which is itself first."""

    def __init__(self, options: Dynamics, bank: Tensor, rows: Tensor) -> None:
        self.options, self.bank, self.rows = options, bank, rows
        scores = (bank[rows] @ bank.T).scatter_(1, rows[:, None], torch.inf)
        self.members = scores.topk(min(options.window, len(bank)), dim=1).indices
        vectors = bank[self.members]
        self.similarity = vectors @ vectors.mT

    def edges(self, k: int) -> Tensor:
        return mutual(self.similarity, k) & (self.similarity > self.options.least_similarity)

    @cached_property
    def best(self) -> tuple[Tensor, Tensor]:
        """The position that propagation reaches most, and how much. It is 0, the row itself, if none is reached."""
        affinity = torch.exp(2 * self.similarity - 2) * self.edges(self.options.attach_neighbours)
        flows = propagate(affinity)[..., 0]
        flows[:, 0] = 0
        flow, position = flows.max(dim=1)
        return position, flow

    @cached_property
    def best_rows(self) -> Tensor:
        return self.members.gather(1, self.best[0][:, None])[:, 0]


def _means(vectors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each vector's group, in order of label, and each group's plain mean."""
    _, groups, sizes = labels.unique(return_inverse=True, return_counts=True)
    return groups, vectors.new_zeros(len(sizes), vectors.shape[1]).index_add_(0, groups, vectors) / sizes[:, None]


def _fuse(labels: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Join the groups of each pair of rows, transitively. The result is numbered below the number of rows."""
    names, groups = labels.unique(return_inverse=True)
    components = linked_components(groups[first], groups[second], len(names))
    return torch.from_numpy(components).to(labels)[groups]
