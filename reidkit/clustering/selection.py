"""Each row's highest scores, out of a matrix that is seen one tile at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from reidkit.utils.arrays import block_elements, places_above, stable_sort, stable_topk

PEAK = 8
"""How many columns share a peak."""


class Best:
    """The `k` highest scores so far of each of `count` rows. Ties go to the column that was offered first.

    Once a row has seen some columns, few others beat its k-th score. One comparison finds those far faster than topk
    does, and they wait until there are enough to be worth a sort.
    """

    def __init__(self, count: int, k: int, dtype: torch.dtype, device: torch.device) -> None:
        self.scores = torch.full((count, k), -torch.inf, dtype=dtype, device=device)
        self.columns = torch.zeros(count, k, dtype=torch.long, device=device)
        self.rows, self.floors = torch.arange(count, device=device), self.scores[:, 0].clone()
        self.waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        self.room, self.fresh = count * k, True

    def offer(self, tile: Tensor, columns: Tensor, rows: Tensor | None = None, *, transposed: bool = False) -> None:
        """Take in the scores of `rows`, by default all, for `columns`. A `transposed` tile is (columns, rows)."""
        rows, k = self.rows if rows is None else rows, self.scores.shape[1]
        floors = self.floors.index_select(0, rows)
        if self.fresh and len(columns) % PEAK == 0 and len(columns) >= PEAK * k:
            # No row has a floor yet. The k-th highest peak of its groups of columns is one, and is cheap.
            peaks = tile.unflatten(0, (PEAK, -1)).amax(0).T if transposed else tile.unflatten(1, (PEAK, -1)).amax(1)
            floors = peaks.topk(k).values[:, -1].nextafter(floors)
        self.fresh = False
        places = places_above(tile, floors if transposed else floors[:, None])
        if len(places) > 4 * k * len(rows):
            scores = tile.T.contiguous() if transposed else tile
            chosen = stable_topk(scores, k)
            found = rows.repeat_interleave(k), columns[chosen.flatten()], scores.gather(1, chosen).flatten()
        else:
            down = places // tile.shape[1]
            across = places - down * tile.shape[1]
            own, other = (across, down) if transposed else (down, across)
            found = rows.index_select(0, own), columns.index_select(0, other), tile.flatten().index_select(0, places)
        self.waiting.append(found)
        self.room -= len(found[0])
        if self.room <= 0:
            self.settle()

    def settle(self) -> tuple[Tensor, Tensor]:
        """Return the (count, k) scores, highest first, and their columns. An empty place has the score -inf."""
        if self.waiting:
            count, k = self.scores.shape
            kept = self.rows.repeat_interleave(k), self.columns.flatten(), self.scores.flatten()
            rows, columns, scores = (torch.cat(each) for each in zip(kept, *self.waiting, strict=True))
            by_score = stable_sort(-scores)
            order = by_score.index_select(0, stable_sort(rows.index_select(0, by_score)))
            lengths = rows.bincount(minlength=count)
            places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(k, device=rows.device)
            chosen = order.index_select(0, places.flatten())
            self.scores, self.columns = (each.index_select(0, chosen).view(count, k) for each in (scores, columns))
            self.floors, self.waiting, self.room = self.scores[:, -1].clone(), [], count * k
        return self.scores, self.columns


def stretches(whole: range, device: torch.device) -> Iterator[range]:
    """Cut a range into the sides of square tiles. On a CPU, such a tile stays in the cache while it is read."""
    side = math.isqrt(block_elements(device) // (4 if device.type == "cpu" else 1)) or 1
    return (whole[start : start + side] for start in range(0, len(whole), side))
