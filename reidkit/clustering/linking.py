"""Linking the clusters of two modalities or cameras, with the evidence for each link."""

from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.utils.arrays import Array, dot_products, query_and_gallery, row_blocks

HUB_NEIGHBOURS, RIVALS = 5, 8
CLEAR_MARGIN = 1.5


class Links(NamedTuple):
    """Pairs of rows, each of which is the other's best match. Each field is (links,)."""

    first: Tensor
    second: Tensor
    margins: Tensor
    """How far a pair is ahead of its runners-up, as a multiple of the lead that a best match has by chance."""


def mutual_links(first: Array, second: Array) -> Links:
    """Return the mutual nearest neighbours of two sets of rows under CSLS (Conneau et al., ICLR 2018).

    Every row has a best match, so a mutual pair alone shows little. Among unrelated rows, the k-th gap between the
    best scores is about 1/k of the first. The later gaps therefore give the lead to expect by chance, and a margin
    well above 1 is evidence of one person. With fewer than three rows on a side there is no evidence, and no link.
    """
    if min(len(first), len(second)) < 3:
        nothing = torch.zeros(0, dtype=torch.long, device=getattr(first, "device", None))
        return Links(nothing, nothing, nothing.float())
    sides = query_and_gallery(first, second)
    hubs = [_best(own, other, HUB_NEIGHBOURS)[0].mean(dim=1) / 2 for own, other in (sides, sides[::-1])]
    (forward, there), (backward, back) = _best(*sides, RIVALS, hubs[1]), _best(*sides[::-1], RIVALS, hubs[0])
    rows = (back[there] == torch.arange(len(there), device=there.device)).nonzero()[:, 0]
    return Links(rows, there[rows], (_margins(forward)[rows] + _margins(backward)[there[rows]]) / 2)


def beyond_chance(clear: float, rows: float) -> bool:
    """Return whether so many links above `CLEAR_MARGIN` show that two sets, the smaller of `rows`, share people.

    Unrelated sets give such a link to at most about a fifth of their rows, and small sets vary more.
    """
    return clear >= 0.19 * rows + 0.5 * max(rows, 1) ** 0.5


def _best(rows: Tensor, columns: Tensor, k: int, penalty: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """Each row's highest scores, and its best column."""
    blocks = row_blocks(len(rows), len(columns), rows.device)
    found = [(dot_products(rows[block], columns) - penalty).topk(min(k, len(columns))) for block in blocks]
    return torch.cat([each.values for each in found]), torch.cat([each.indices[:, 0] for each in found])


def _margins(scores: Tensor) -> Tensor:
    gaps = -scores.diff(dim=1) * torch.arange(1, scores.shape[1], device=scores.device)
    return gaps[:, 0] / gaps[:, 1:].mean().clamp(min=1e-6)
