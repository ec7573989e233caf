"""The k-reciprocal Jaccard distance and DBSCAN, with no N x N array."""

from typing import Any

from reidkit.clustering.density import dbscan
from reidkit.clustering.frames import near_duplicates
from reidkit.clustering.jaccard import Graph, jaccard_graph
from reidkit.clustering.linking import Links, mutual_links
from reidkit.clustering.neighbours import Backend, Neighbours, nearest_neighbours
from reidkit.clustering.reciprocal import Variant
from reidkit.clustering.streaming import Device
from reidkit.utils.arrays import Array, like

__all__ = [
    "Backend",
    "Graph",
    "Links",
    "Neighbours",
    "Variant",
    "cluster",
    "dbscan",
    "jaccard_graph",
    "mutual_links",
    "near_duplicates",
    "nearest_neighbours",
]


def cluster(
    features: Array,
    *,
    k1: int = 30,
    k2: int = 6,
    eps: float = 0.6,
    min_samples: int = 4,
    variant: Variant = "cluster",
    neighbours: Backend = "exact",
    device: Device = None,
) -> Any:
    """DBSCAN labels on the Jaccard distance, -1 for noise, as the same kind of array as `features`.

    The work is done on `device`, by default the features' own, and a tensor of labels stays there.
    """
    graph = jaccard_graph(features, k1=k1, k2=k2, eps=eps, variant=variant, neighbours=neighbours, device=device)
    return like(features, dbscan(graph, eps=eps, min_samples=min_samples))
