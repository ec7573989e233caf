"""Each sample as a sparse weight vector over its k-reciprocal neighbours (Zhong et al., CVPR 2017)."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from reidkit.clustering.neighbours import Backend, Neighbours, nearest_neighbours, squared_distance
from reidkit.clustering.streaming import UnitRows
from reidkit.errors import UsageError, suggest
from reidkit.utils.allocator import reusing_memory
from reidkit.utils.arrays import block_elements, expand_ranges, row_blocks, stable_sort

Variant = Literal["cluster", "classic"]
"""`cluster` is SpCL's form. `classic`, the re-ranking paper's, takes one more neighbour and scales each row."""


class SparseRows(NamedTuple):
    """A square matrix, with its entries in row order."""

    size: int
    rows: Tensor
    columns: Tensor
    values: Tensor

    def offsets(self) -> Tensor:
        """Where each row's entries start, and where the last one ends."""
        return torch.searchsorted(self.rows, torch.arange(self.size + 1, device=self.rows.device))

    def select(self, kept: Tensor) -> "SparseRows":
        """The matrix with only the entries that the mask keeps."""
        entries = kept.nonzero()[:, 0]
        return SparseRows(self.size, self.rows[entries], self.columns[entries], self.values[entries])

    def shared(self) -> Tensor:
        """Whether each entry's column is used by another row too."""
        return (self.columns.bincount() > 1)[self.columns]


def reciprocal_vectors(
    features: Tensor | UnitRows, k1: int, k2: int, variant: Variant, backend: Backend = "exact"
) -> tuple[SparseRows, Tensor]:
    """Return the sparse (N, N) k-reciprocal vectors of unit features, and the scale of each row's distances.

    Each vector sums to 1 (Zhong et al., CVPR 2017).
    """
    if variant not in get_args(Variant):
        raise UsageError(f"Unknown Jaccard variant '{variant}'. {suggest(variant, get_args(Variant))}")
    length = k1 + (variant == "classic")
    if k1 < 1 or not 1 <= k2 <= length:
        raise UsageError(f"k1 must be at least 1, and k2 from 1 to k1. Here k1={k1} and k2={k2}.")
    features = UnitRows.of(features)
    with reusing_memory(features.device, worthwhile=len(features) > 4096):
        neighbours = nearest_neighbours(features, length, backend=backend, farthest=variant == "classic")
        scale = neighbours.farthest.clamp(min=1e-12) if variant == "classic" else torch.ones_like(neighbours.farthest)
        weights = reciprocal_weights(features, neighbours, round(k1 / 2) + 1, scale)
        return average_rows(weights, neighbours.indices[:, :k2]), scale


def reciprocal_weights(features: Tensor | UnitRows, neighbours: Neighbours, half: int, scale: Tensor) -> SparseRows:
    """Return a sparse softmax of minus the distance, over each row's expanded set of k-reciprocal neighbours."""
    features, mutual = UnitRows.of(features, scale.device), _mutual(neighbours.indices)
    rows, positions = mutual.nonzero(as_tuple=True)
    extra_rows, extra_columns = _expansion(neighbours.indices, mutual, half)
    distances = [neighbours.distances[rows, positions]]
    for block in row_blocks(len(extra_rows), 4 * features.width, features.device):
        first, second = (features[each[block]] for each in (extra_rows, extra_columns))
        distances.append(squared_distance(first.mul_(second).sum(dim=1)))
    columns = torch.cat([neighbours.indices[rows, positions], extra_columns])
    order = stable_sort(rows := torch.cat([rows, extra_rows]))
    rows = rows[order]
    weights = torch.exp(-torch.cat(distances)[order] / scale[rows])
    totals = torch.zeros_like(scale).index_add_(0, rows, weights)
    return SparseRows(len(features), rows, columns[order], weights / totals[rows])


def average_rows(matrix: SparseRows, sources: Tensor) -> SparseRows:
    """Return the sparse matrix whose row i is the mean of the rows `sources[i]`, which is local query expansion."""
    size, per_row = sources.shape
    offsets = matrix.offsets()
    lengths = offsets.diff()
    keys, values = [], []
    for block in row_blocks(size, 4 * per_row * int(lengths.max()), sources.device):
        chosen = sources[block].flatten()
        owners, entries = expand_ranges(offsets[chosen], lengths[chosen])
        bases = torch.arange(len(chosen), device=chosen.device) // per_row * size
        cells = bases.index_select(0, owners).add_(matrix.columns.index_select(0, entries))
        order = stable_sort(cells)
        unique, slots = cells.index_select(0, order).unique_consecutive(return_inverse=True)
        terms = matrix.values.index_select(0, entries.index_select(0, order))
        keys.append(block.start * size + unique)
        values.append(terms.new_zeros(len(unique)).scatter_add_(0, slots, terms))
    key = torch.cat(keys)
    return SparseRows(size, key // size, key % size, torch.cat(values) / per_row)


def table_height(size: int) -> int:
    """How many rows of a (size, size) matrix to lay out densely. With too few, the blocks would number N squared."""
    return min(size, max(64, block_elements() // size))


def _mutual(indices: Tensor) -> Tensor:
    """Whether each listed neighbour lists the row in return, in which case their pair is listed twice."""
    own = torch.arange(len(indices), device=indices.device)[:, None]
    pairs = (indices.minimum(own) * len(indices) + indices.maximum(own)).flatten()
    order = stable_sort(pairs)
    twice, mutual = pairs.index_select(0, order).diff() == 0, (indices == own).flatten()
    return mutual.index_fill_(0, torch.cat([order[:-1][twice], order[1:][twice]]), True).view_as(indices)


def _expansion(indices: Tensor, mutual: Tensor, half: int) -> tuple[Tensor, Tensor]:
    """The pairs added by mutual neighbours whose own half-length set lies over two thirds inside the row's."""
    count, length = indices.shape
    short_mutual = _mutual(indices[:, :half])
    sizes = short_mutual.sum(dim=1)
    # The spare column `count` stands for a neighbour that is not mutual, and is in no set.
    short, members = indices[:, :half].masked_fill(~short_mutual, count), indices.masked_fill(~mutual, count)
    height = max(1, min(table_height(count), block_elements(indices.device) // (4 * length * half)))
    table, keys = mutual.new_zeros((height, count + 1), dtype=torch.uint8), []
    for start in range(0, count, height):
        block = slice(start, start + height)
        listed = indices[block]
        candidates = short.index_select(0, listed.flatten()).unflatten(0, listed.shape)
        table.scatter_(1, members[block], mutual[block].byte())
        inside = table.gather(1, candidates.flatten(1)).view_as(candidates)
        table.scatter_(1, members[block], 0)
        found, whole = inside.sum(dim=2, dtype=torch.int32), sizes[listed]
        rows, places = (mutual[block] & (3 * found > 2 * whole) & (found < whole)).nonzero(as_tuple=True)
        offered = candidates[rows, places]
        added = (inside[rows, places] == 0) & (offered < count)
        keys.append(((start + rows[:, None]) * count + offered)[added].unique())
    key = torch.cat(keys)
    return key // count, key % count
