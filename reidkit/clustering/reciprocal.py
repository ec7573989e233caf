"""Each sample as a sparse weight vector over its k-reciprocal neighbours (Zhong et al., CVPR 2017)."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from reidkit.clustering.neighbours import Backend, Neighbours, nearest_neighbours, squared_distance
from reidkit.errors import UsageError, suggest
from reidkit.utils.allocator import reusing_memory
from reidkit.utils.arrays import expand_ranges, row_blocks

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
    features: Tensor, k1: int, k2: int, variant: Variant, backend: Backend = "exact"
) -> tuple[SparseRows, Tensor]:
    """Return the sparse (N, N) k-reciprocal vectors of unit features, and the scale of each row's distances.

    Each vector sums to 1 (Zhong et al., CVPR 2017).
    """
    if variant not in get_args(Variant):
        raise UsageError(f"Unknown Jaccard variant '{variant}'. {suggest(variant, get_args(Variant))}")
    length = k1 + (variant == "classic")
    if k1 < 1 or not 1 <= k2 <= length:
        raise UsageError(f"k1 must be at least 1, and k2 from 1 to k1. Here k1={k1} and k2={k2}.")
    with reusing_memory(features.device, worthwhile=len(features) > 4096):
        neighbours = nearest_neighbours(features, length, backend=backend)
        scale = neighbours.farthest.clamp(min=1e-12) if variant == "classic" else torch.ones_like(neighbours.farthest)
        weights = reciprocal_weights(features, neighbours, round(k1 / 2) + 1, scale)
        return average_rows(weights, neighbours.indices[:, :k2]), scale


def reciprocal_weights(features: Tensor, neighbours: Neighbours, half: int, scale: Tensor) -> SparseRows:
    """Return a sparse softmax of minus the distance, over each row's expanded set of k-reciprocal neighbours."""
    mutual = _mutual(neighbours.indices)
    rows, positions = mutual.nonzero(as_tuple=True)
    extra_rows, extra_columns = _expansion(neighbours.indices, mutual, half)
    distances = [neighbours.distances[rows, positions]]
    for block in row_blocks(len(extra_rows), 4 * features.shape[1], features.device):
        first, second = (features.index_select(0, each[block]) for each in (extra_rows, extra_columns))
        distances.append(squared_distance(first.mul_(second).sum(dim=1)))
    columns = torch.cat([neighbours.indices[rows, positions], extra_columns])
    rows, order = torch.cat([rows, extra_rows]).sort(stable=True)
    weights = torch.exp(-torch.cat(distances)[order] / scale[rows])
    totals = torch.zeros_like(scale).index_add_(0, rows, weights)
    return SparseRows(len(features), rows, columns[order], weights / totals[rows])


def average_rows(matrix: SparseRows, sources: Tensor) -> SparseRows:
    """Return the sparse matrix whose row i is the mean of the rows `sources[i]`, which is local query expansion."""
    size, per_row = sources.shape
    offsets = matrix.offsets()
    lengths = offsets.diff()
    keys, values = [], []
    for block in row_blocks(size, 4 * per_row * int(lengths.max())):
        chosen = sources[block].flatten()
        owners, entries = expand_ranges(offsets[chosen], lengths[chosen])
        unique, slots = ((block.start + owners // per_row) * size + matrix.columns[entries]).unique(return_inverse=True)
        keys.append(unique)
        values.append(matrix.values.new_zeros(len(unique)).index_add_(0, slots, matrix.values[entries]))
    key = torch.cat(keys)
    return SparseRows(size, key // size, key % size, torch.cat(values) / per_row)


def _mutual(indices: Tensor) -> Tensor:
    """Whether each listed neighbour lists the row in return."""
    count, length = indices.shape
    own = torch.arange(count, device=indices.device)[:, None, None]
    return torch.cat(
        [
            (indices[indices[block]] == own[block]).any(dim=2)
            for block in row_blocks(count, 2 * length**2, indices.device)
        ]
    )


def _expansion(indices: Tensor, mutual: Tensor, half: int) -> tuple[Tensor, Tensor]:
    """The pairs added by mutual neighbours whose own half-length set lies over two thirds inside the row's."""
    count, length = indices.shape
    short = indices[:, :half]
    short_mutual = _mutual(short)
    members = indices.masked_fill(~mutual, count).sort(dim=1).values
    keys = []
    for block in row_blocks(count, 4 * length * half, indices.device):
        candidates, real = short[indices[block]], short_mutual[indices[block]]
        slots = torch.searchsorted(members[block], candidates.flatten(1)).clamp(max=length - 1)
        inside = (members[block].gather(1, slots).view_as(candidates) == candidates) & real
        accepted = mutual[block] & (3 * inside.sum(dim=2) > 2 * real.sum(dim=2))
        added = accepted[:, :, None] & real & ~inside
        keys.append(((block.start + added.nonzero()[:, 0]) * count + candidates[added]).unique())
    key = torch.cat(keys)
    return key // count, key % count
