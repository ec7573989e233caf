"""Which pairs of images to ask a person about, and what the answers say of a model's accuracy."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from scipy.stats import binomtest
from torch import Tensor

from reidkit.labels import centroids
from reidkit.samplers import members_by_label
from reidkit.utils.arrays import dot_products, row_blocks

Rows = tuple[int, int]


class Estimate(NamedTuple):
    rank1: float
    """The share of right matches among those that were judged."""
    interval: tuple[float, float]
    right: int
    wrong: int
    unsure: int


def estimate(right: int, wrong: int, unsure: int = 0) -> Estimate:
    """Return Rank-1 from a random sample of best matches, with Wilson's 95% interval.

    The hard pairs are the ones left unsure, so the interval allows for all of them being wrong, or all right.
    """
    count = right + wrong + unsure
    least, most = (binomtest(each, count).proportion_ci(method="wilson") for each in (right, right + unsure))
    return Estimate(right / (right + wrong), (float(least.low), float(most.high)), right, wrong, unsure)


def random_pairs(features: Tensor, sides: Tensor, count: int, seed: int) -> list[Rows]:
    """Draw rows of the (N, width) unit features, and pair each with its best match on another of the (N,) sides."""
    queries = torch.randperm(len(features), generator=torch.Generator().manual_seed(seed))[:count]
    pairs: list[Rows] = []
    for block in row_blocks(len(queries), len(features)):
        rows = queries[block]
        cosines = dot_products(features[rows], features).masked_fill_(sides[rows, None] == sides, -torch.inf)
        pairs += zip(rows.tolist(), cosines.argmax(dim=1).tolist(), strict=True)
    return pairs


def doubtful_pairs(features: Tensor, sides: Tensor, classes: Tensor, taken: set[int]) -> Iterator[Rows]:
    """Yield a typical image from each of two clusters on different sides, with the most doubtful decision first.

    A cluster is the part of one of the (N,) classes that lies on one side, and the clusters of one class are linked.
    No row is yielded twice, nor one of `taken`, so that the answers cannot contradict each other.
    """
    rows = (classes >= 0).nonzero()[:, 0]
    if len(rows) == 0:
        return
    (side, person), clusters = torch.stack([sides[rows], classes[rows]]).unique(dim=1, return_inverse=True)
    centres, waiting = centroids(features[rows], clusters), {}
    for cluster, places in members_by_label(clusters).items():
        members = rows[places]
        order = (features[members] @ centres[cluster]).argsort(stable=True)
        waiting[cluster] = [row for row in members[order].tolist() if row not in taken]
    for one, other in _by_doubt(centres, side, person):
        if waiting[one] and waiting[other]:
            yield waiting[one].pop(), waiting[other].pop()


def _by_doubt(centres: Tensor, sides: Tensor, classes: Tensor) -> list[Rows]:
    """Each cluster with its nearest linked cluster, and with its nearest rival.

    A link is doubtful by how near its ends' rivals come, and a missing one by how far it beats its ends' own links.
    """
    cosines, partners = torch.empty(2, len(centres)), torch.empty(2, len(centres), dtype=torch.long)
    for block in row_blocks(len(centres), len(centres)):
        products = dot_products(centres[block], centres).masked_fill_(sides[block, None] == sides, -torch.inf)
        linked = classes[block, None] == classes
        for kind, wanted in enumerate((linked, ~linked)):
            cosines[kind, block], partners[kind, block] = products.where(wanted, -torch.inf).max(dim=1)
    alternatives = cosines.flip(0).clamp(min=0)
    leads = cosines - (alternatives + alternatives.gather(1, partners)) / 2
    doubts, found = leads * torch.tensor([[-1], [1]]), cosines.isfinite()
    pairs = torch.stack([torch.arange(len(centres)).expand(2, -1)[found], partners[found]], dim=1).sort(dim=1).values
    return list(dict.fromkeys(map(tuple, pairs[doubts[found].argsort(descending=True, stable=True)].tolist())))
