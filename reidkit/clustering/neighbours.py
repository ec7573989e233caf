"""Nearest neighbours: exact, tile by tile, or approximate."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from reidkit.clustering.approximate import REFINEMENTS, approximate_search, least_similarities, refine
from reidkit.clustering.selection import Best, stretches
from reidkit.clustering.streaming import Device, UnitRows
from reidkit.errors import UsageError, suggest
from reidkit.utils.arrays import Array, dot_products, like
from reidkit.utils.distributed import current_world

Backend = Literal["exact", "auto", "faiss"]
"""`faiss` is an approximate search in the manner of that library's inverted file. `auto` takes it for large sets."""
EXACT_ROWS = 50_000
"""`auto` searches among up to this many rows exactly."""


class Neighbours(NamedTuple):
    """The k nearest neighbours of each of N rows, with their distances."""

    indices: Tensor
    """(N, k): each row itself, then the others from nearest to farthest. Ties go to the lower index."""
    distances: Tensor
    """(N, k): squared Euclidean."""
    farthest: Tensor
    """(N,): the squared distance to the farthest of all rows."""


def nearest_neighbours(
    features: Array | UnitRows,
    k: int,
    among: slice = slice(None),
    backend: Backend = "exact",
    *,
    device: Device = None,
    farthest: bool = True,
) -> Neighbours:
    """The `k` nearest of each row by cosine, among a stretch of the rows, or the whole stretch if it is shorter.

    The features pass through `device` in tiles, and are never copied whole. The result holds NumPy arrays if they are
    one, and otherwise tensors on that device. With `farthest=False` that field is not computed, and holds zeros.
    """
    if backend not in get_args(Backend):
        raise UsageError(f"Unknown source of neighbours '{backend}'. {suggest(backend, get_args(Backend))}")
    if k < 1:
        raise UsageError(f"k must be at least 1, not {k}.")
    unit = UnitRows.of(features, device)
    rows, columns = current_world().share(len(unit)), range(len(unit))[among]
    exact = backend == "exact" or (backend == "auto" and len(columns) <= EXACT_ROWS)
    own = (_exact if exact else _approximate)(unit, min(k, len(columns)), rows, columns, farthest)
    indices, similarities, least = (_with_other_shares(each, rows, len(unit)) for each in own)
    found = indices, squared_distance(similarities), squared_distance(least)
    return Neighbours(*(each if features is unit else like(features, each) for each in found))  # type: ignore[arg-type]


def squared_distance(similarity: Tensor) -> Tensor:
    return (2 - 2 * similarity).clamp(min=0)


def _exact(features: UnitRows, k: int, rows: range, columns: range, farthest: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For the rows: the nearest columns, their similarities, and the least similarity."""
    device, dtype = features.device, features.dtype
    numbers = torch.arange(len(features), device=device)
    indices, similarities = numbers.new_empty(len(features), k), numbers.new_empty(len(features), k, dtype=dtype)
    least = numbers.new_full((len(features),), torch.inf, dtype=dtype)
    best = {strip: Best(len(strip), k, dtype, device) for strip in stretches(rows, device)}
    # A tile serves its mirror image too, which halves the arithmetic. Each row still meets the columns in order.
    mirrored = rows == columns
    for strip in stretches(rows, device):
        queries, own = features[strip], slice(strip.start, strip.stop)
        for stretch in stretches(columns[strip.start - rows.start :] if mirrored else columns, device):
            tile, other = dot_products(queries, features[stretch]), slice(stretch.start, stretch.stop)
            if farthest:
                least[own].clamp_(max=tile.amin(dim=1))
                if mirrored:
                    least[other].clamp_(max=tile.amin(dim=0))
            tile.diagonal(strip.start - stretch.start).fill_(torch.inf)
            best[strip].offer(tile, numbers[other])
            if mirrored and stretch != strip:
                best[stretch].offer(tile, numbers[own], transposed=True)
        similarities[own], indices[own] = best.pop(strip).settle()
    own = slice(rows.start, rows.stop)
    return indices[own], similarities[own], least[own]


def _approximate(
    features: UnitRows, k: int, rows: range, columns: range, farthest: bool
) -> tuple[Tensor, Tensor, Tensor]:
    indices = approximate_search(features, k, rows, columns)
    for _ in range(REFINEMENTS):
        indices, similarities = refine(features, _with_other_shares(indices, rows, len(features)), rows, columns)
    least = least_similarities(features, rows, columns) if farthest else similarities.new_ones(len(rows))
    return indices, similarities, least


def _with_other_shares(own: Tensor, rows: range, count: int) -> Tensor:
    whole = own.new_empty(count, *own.shape[1:])
    whole[rows.start : rows.stop] = own
    current_world().complete_(whole, rows)
    return whole
