"""DBSCAN on a sparse graph."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from reidkit.clustering.jaccard import Graph
from reidkit.errors import UsageError


def dbscan(graph: Graph, *, eps: float, min_samples: int = 4) -> Tensor:
    """Return the (N,) DBSCAN labels of a graph's rows, with -1 for an outlier (Ester et al., KDD 1996).

    They are those that scikit-learn gives on the dense matrix, numbering included.
    """
    if eps > graph.eps:
        raise UsageError(f"The graph holds distances up to {graph.eps}, so it cannot serve eps={eps}.")
    if min_samples < 1:
        raise UsageError(f"min_samples must be at least 1, not {min_samples}.")
    size, close = graph.size, graph.distances <= eps
    first, second = graph.first[close], graph.second[close]
    own = torch.arange(size, device=first.device)
    twins = own if graph.twins is None else graph.twins
    source, target = torch.cat([first, second[first != second]]), torch.cat([second, first[first != second]])
    reached = twins.bincount(minlength=size)[target] - (source == target).long()
    core = torch.ones_like(own).index_add_(0, source, reached) >= min_samples

    linked = core[source] & core[target]
    once = core[first] & core[second]
    components = linked_components(first[once], second[once], size)
    lowest_member = np.unique(components, return_index=True)[1][components]

    # A cluster is named by its lowest core sample, and a border sample takes the lowest name in reach.
    names = torch.from_numpy(lowest_member).to(core.device).masked_fill(~core, size)
    names = names.scatter_reduce(0, target, names[source], "amin")
    # Twins go with their first, unless they are core samples that reach no core sample, not even each other.
    alone = core.index_fill(0, source[linked], False)
    names = torch.where(alone[twins], own, names[twins])
    return names.unique(return_inverse=True)[1].masked_fill(names == size, -1)


def linked_components(first: Tensor, second: Tensor, size: int) -> np.ndarray:
    """Return the (size,) connected component of each node, where `first[i]` and `second[i]` are joined both ways."""
    edges = first.cpu().numpy(), second.cpu().numpy()
    return connected_components(coo_array((np.ones(len(first), bool), edges), shape=(size, size)))[1]
