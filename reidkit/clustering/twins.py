"""Finding crowds of samples that the Jaccard distance cannot tell apart, such as black frames or frozen video."""

import torch
from torch import Tensor

from reidkit.clustering.reciprocal import SparseRows

CROWD = 64
"""Up to this many twins cost no more than one person's images do, so they are left as they are."""


def first_twins(vectors: SparseRows) -> Tensor:
    """For each row in a crowd of twins, the first row of that crowd. For any other row, itself.

    Twins are equal in every column that more than one row uses, so they are equally far from any other row.
    """
    shared = vectors.shared()
    # Twins have equal checksums, which spares nearly all other rows the exact comparison.
    terms = (vectors.columns + vectors.values.float().view(torch.int32)).mul_(shared)
    checksums = terms.new_zeros(vectors.size).index_add_(0, vectors.rows, terms)
    _, group, sizes = checksums.unique(return_inverse=True, return_counts=True)
    suspected = sizes[group] > CROWD
    suspects = vectors.select(shared & suspected[vectors.rows])
    offsets, columns, values = (
        suspects.offsets().tolist(),
        suspects.columns.cpu().numpy(),
        suspects.values.cpu().numpy(),
    )
    crowds: dict[bytes, list[int]] = {}
    for row in suspected.nonzero()[:, 0].tolist():
        own = slice(offsets[row], offsets[row + 1])
        crowds.setdefault(columns[own].tobytes() + values[own].tobytes(), []).append(row)
    twins = torch.arange(vectors.size, device=vectors.rows.device)
    for rows in crowds.values():
        if len(rows) > CROWD:
            twins[rows] = rows[0]
    return twins
