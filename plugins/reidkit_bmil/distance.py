"""A Jaccard distance in which every image has as many neighbours in one modality as in the other."""

import torch

from reidkit import UsageError
from reidkit.clustering import Backend, Graph, Neighbours, nearest_neighbours
from reidkit.clustering.jaccard import graph_of
from reidkit.clustering.reciprocal import average_rows, reciprocal_weights
from reidkit.utils.arrays import Array, unit_rows


def balanced_graph(
    visible: Array, infrared: Array, *, k1: int = 30, k2: int = 6, eps: float = 0.6, neighbours: Backend = "exact"
) -> Graph:
    """Return the Jaccard graph of both modalities' (images, width) features, visible first (Wang et al., AAAI 2026).

    Each image has k1 / 2 neighbours in each modality, and its vector is averaged over k2 in each.
    """
    if min(len(visible), len(infrared)) < k2:
        raise UsageError(f"Balanced clustering needs at least k2={k2} images in each modality.")
    features, each = torch.cat([unit_rows(visible, "visible"), unit_rows(infrared, "infrared")]), max(1, k1 // 2)
    halves = [
        nearest_neighbours(features, max(each, k2), among, neighbours)
        for among in (slice(len(visible)), slice(len(visible), None))
    ]
    indices = torch.cat([half.indices[:, :each] for half in halves], dim=1)
    distances = torch.cat([half.distances[:, :each] for half in halves], dim=1)
    own = indices == torch.arange(len(features), device=indices.device)[:, None]
    order = distances.masked_fill(own, -1).argsort(dim=1, stable=True)
    unscaled = distances.new_ones(len(features))
    merged = Neighbours(indices.gather(1, order), distances.gather(1, order), unscaled)
    weights = reciprocal_weights(features, merged, round(k1 / 2) + 1, unscaled)
    return graph_of(average_rows(weights, torch.cat([half.indices[:, :k2] for half in halves], dim=1)), eps)
