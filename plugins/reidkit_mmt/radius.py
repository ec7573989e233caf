"""MMT's rule for DBSCAN's eps."""

import torch

from reidkit.clustering import Backend
from reidkit.clustering.jaccard import distinct_pairs
from reidkit.clustering.reciprocal import reciprocal_vectors
from reidkit.clustering.twins import first_twins
from reidkit.utils.arrays import Array, unit_rows

ZERO = 1e-6
"""A distance that is zero on paper comes out below this."""


def radius_from_share(
    features: Array, share: float = 0.0016, *, k1: int = 20, k2: int = 6, neighbours: Backend = "exact"
) -> float:
    """Return an eps for (N, width) features: the mean of the smallest `share` of their non-zero Jaccard distances."""
    vectors, _ = reciprocal_vectors(unit_rows(features), k1, k2, "classic", neighbours)
    pairs, twins = len(features) * (len(features) - 1) // 2, first_twins(vectors)
    most, copies = max(1, round(share * pairs)), twins.bincount()
    smallest, repeats = vectors.values.new_empty(0), copies.new_empty(0)
    for first, second, distances in distinct_pairs(vectors, twins):
        counts = torch.where(first == second, copies[first] * (copies[first] - 1) // 2, copies[first] * copies[second])
        apart = distances >= ZERO
        pairs -= int(counts[~apart].sum())
        smallest = torch.cat([smallest, distances[apart]])
        smallest, order = smallest.topk(min(most, len(smallest)), largest=False)
        repeats = torch.cat([repeats, counts[apart]])[order]
    wanted = max(1, round(share * pairs))
    taken = repeats.cumsum(0).clamp(max=wanted).diff(prepend=repeats.new_zeros(1))
    # Pairs that share no neighbour are at distance 1.
    return (float((smallest * taken).sum()) + wanted - int(taken.sum())) / wanted
