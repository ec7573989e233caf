"""k-reciprocal re-ranking (Zhong et al., CVPR 2017)."""

from typing import Any

import torch

from reidkit.clustering.jaccard import close_pairs
from reidkit.clustering.neighbours import squared_distance
from reidkit.clustering.reciprocal import reciprocal_vectors
from reidkit.errors import UsageError
from reidkit.utils.arrays import Array, dot_products, like, query_and_gallery, row_blocks


def rerank(query: Array, gallery: Array, *, k1: int = 20, k2: int = 6, lambda_value: float = 0.3) -> Any:
    """Return the (queries, gallery) distance after k-reciprocal re-ranking (Zhong et al., CVPR 2017).

    It is the same kind of array as `query`. Score it with `evaluate(distance=)`.
    """
    if not 0 <= lambda_value <= 1:
        raise UsageError(f"lambda_value must be from 0 to 1, not {lambda_value}.")
    queries, entries = query_and_gallery(query, gallery)
    vectors, scale = reciprocal_vectors(torch.cat([queries, entries]), k1, k2, "classic")
    distance = queries.new_empty(len(queries), len(entries))
    for columns in row_blocks(len(entries), max(len(queries), entries.shape[1])):
        original = squared_distance(dot_products(queries, entries[columns])).div_(scale[: len(queries), None])
        distance[:, columns] = original.mul_(lambda_value).add_(1 - lambda_value)
    for first, second, jaccard in close_pairs(vectors, len(queries)):
        kept = second >= len(queries)
        distance[first[kept], second[kept] - len(queries)] -= (1 - lambda_value) * (1 - jaccard[kept])
    return like(query, distance)
