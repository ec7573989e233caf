"""Approximate neighbours from faiss, for sets on which the exact search's N squared is too slow."""

import logging
import math

import torch
from torch import Tensor

from reidkit.arrays import row_blocks
from reidkit.extras import import_faiss

logger = logging.getLogger(__name__)

PROBES = 32
"""How many of the sqrt(N) * 4 cells each row looks in."""
POINTS_PER_CELL = 40
"""faiss wants at least 39 to place a cell."""


def approximate_search(queries: Tensor, entries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The similarities and indices of each query's `k` best entries. Where it finds fewer, the index is -1."""
    faiss, (count, width) = import_faiss(), entries.shape
    cells = max(1, min(4 * math.isqrt(count), count // POINTS_PER_CELL))
    index = faiss.index_factory(width, f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
    on_gpu = entries.is_cuda and faiss.get_num_gpus() > 0 and k <= 2048
    if on_gpu:
        resources = faiss.StandardGpuResources()
        index = faiss.index_cpu_to_gpu(resources, entries.device.index, index)
    logger.debug("faiss searches %d cells on the %s.", cells, "GPU" if on_gpu else "CPU")
    index.nprobe, index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = PROBES, POINTS_PER_CELL, 1
    points = entries.float().cpu().numpy()
    index.train(points)
    index.add(points)
    blocks = [index.search(queries[block].float().cpu().numpy(), k) for block in row_blocks(len(queries), 4 * width)]
    similarities, indices = (torch.cat(list(map(torch.from_numpy, each))) for each in zip(*blocks, strict=True))
    return similarities.to(queries), indices.to(queries.device)
