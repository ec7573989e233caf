"""Near-identical video frames, which would otherwise fill each other's neighbourhoods."""

import numpy as np
import torch
from torch import Tensor

from reidkit.clustering.neighbours import Backend, nearest_neighbours
from reidkit.labels import centroids

NEIGHBOURS = 16


def near_duplicates(features: Tensor, cosine: float = 0.9, *, neighbours: Backend = "exact") -> Tensor:
    """Number the groups of unit rows that are within `cosine` of their group's first row, from 0.

    A row never joins through another, so a slow walk does not chain into one group. A scene that stands still for
    more frames than one search returns is gathered by searching again among the groups.
    """
    groups, rows = torch.arange(len(features), device=features.device), features
    while True:
        found = nearest_neighbours(rows, NEIGHBOURS, backend=neighbours)
        close, firsts = (found.distances < 2 - 2 * cosine).cpu().numpy(), np.arange(len(rows))
        for row, others in enumerate(found.indices.cpu().numpy()):
            if firsts[row] == row and len(others := others[close[row] & (others != row)]):
                # Copies all list the same few rows, so a later one joins the group that those are in.
                firsts[row] = min(row, firsts[others].min()) if close[row].all() else row
                firsts[others[(others > row) & (firsts[others] == others)]] = firsts[row]
        merged = torch.from_numpy(firsts).to(groups).unique(return_inverse=True)[1]
        groups = merged[groups]
        if not close.all(axis=1).any() or int(merged.max()) + 1 == len(rows):
            return groups
        rows = centroids(features, groups)
