"""MMT's rule for DBSCAN's eps."""

import torch
from torch import Tensor

from reidkit.clustering import Backend
from reidkit.clustering.jaccard import close_pairs
from reidkit.clustering.reciprocal import reciprocal_vectors

ZERO = 1e-6
"""A distance that is zero on paper comes out below this."""


def radius_from_share(
    features: Tensor, share: float = 0.0016, *, k1: int = 20, k2: int = 6, neighbours: Backend = "exact"
) -> float:
    """The mean of the smallest `share` of the non-zero Jaccard distances between unit rows."""
    vectors, _ = reciprocal_vectors(features, k1, k2, "classic", neighbours)
    pairs = len(features) * (len(features) - 1) // 2
    most, smallest = max(1, round(share * pairs)), features.new_empty(0)
    for _, _, distances in close_pairs(vectors, vectors.size):
        pairs -= int((distances < ZERO).sum())
        smallest = torch.cat([smallest, distances[distances >= ZERO]])
        smallest = smallest.topk(min(most, len(smallest)), largest=False).values
    wanted = max(1, round(share * pairs))
    # Pairs that share no neighbour are at distance 1.
    return (float(smallest[:wanted].sum()) + max(0, wanted - len(smallest))) / wanted
