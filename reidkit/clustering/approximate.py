"""Approximate neighbours from faiss, for sets on which the exact search's N squared is too slow."""

import logging
import math

import torch
from torch import Tensor

from reidkit.utils.arrays import dot_products, row_blocks, stable_topk
from reidkit.utils.extras import import_faiss

logger = logging.getLogger(__name__)

PROBES = 32
"""How many of the sqrt(N) * 4 cells each row looks in."""
POINTS_PER_CELL = 40
"""faiss wants at least 39 to place a cell."""
REFINEMENTS = 2
FOLLOWED = 11
"""A refinement tries this many neighbours of this many of a row's neighbours."""
FARTHEST_SAMPLE = 2048


def approximate_search(queries: Tensor, entries: Tensor, k: int) -> Tensor:
    """Each query's `k` best entries among those in the cells nearest to it."""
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
    found = queries.new_empty((len(queries), k), dtype=torch.long)
    for block in row_blocks(len(queries), 4 * width):
        found[block] = torch.from_numpy(index.search(queries[block].float().cpu().numpy(), k)[1])
    # faiss pads with -1 where the cells hold fewer than k.
    short = (found < 0).any(dim=1).nonzero()[:, 0]
    for block in row_blocks(len(short), count):
        found[short[block]] = dot_products(queries[short[block]], entries).topk(k, dim=1).indices
    return found


def refine(features: Tensor, indices: Tensor, rows: range, columns: range) -> tuple[Tensor, Tensor]:
    """For the rows: the best of their neighbours and their neighbours' neighbours, and the similarities.

    A person's images straddle many cells, but are close to each other (Dong et al., WWW 2011).
    """
    k, numbers = indices.shape[1], torch.arange(rows.start, rows.stop, device=features.device)
    best, similarities = indices.new_empty(len(rows), k), features.new_empty(len(rows), k)
    for block in row_blocks(len(rows), (k + FOLLOWED**2) * features.shape[1], features.device):
        own = numbers[block, None]
        known = indices[numbers[block]]
        # A row may have lost its own place to copies of itself.
        itself = own.where((own >= columns.start) & (own < columns.stop), known[:, :1])
        tried = torch.cat([itself, known, indices[known[:, :FOLLOWED], :FOLLOWED].flatten(1)], dim=1).sort(dim=1).values
        scores = features.index_select(0, tried.flatten()).unflatten(0, tried.shape).mul_(features[own]).sum(dim=2)
        scores.masked_fill_(tried == own, torch.inf)[:, 1:].masked_fill_(tried.diff(dim=1) == 0, -torch.inf)
        order = stable_topk(scores, k)
        best[block], similarities[block] = tried.gather(1, order), scores.gather(1, order)
    return best, similarities


def least_similarities(queries: Tensor, entries: Tensor) -> Tensor:
    """The farthest row only scales the distances, so the farthest of an even sample stands in for it."""
    sample, least = entries[:: max(1, len(entries) // FARTHEST_SAMPLE)], queries.new_empty(len(queries))
    for block in row_blocks(len(queries), len(sample)):
        least[block] = dot_products(queries[block], sample).amin(dim=1)
    return least
