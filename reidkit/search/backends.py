"""The rows of a large array that are most similar to a query. The array may be memory-mapped."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.utils.arrays import dot_products, row_blocks, stable_topk, viewed
from reidkit.utils.extras import import_faiss
from reidkit.utils.files import replacing

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
QUERY_BLOCK, MANY_QUERIES = 1024, 256
SHORTLIST = 400
TRAINING_ROWS = 4_000
GPU_MOST = 2048
"""The most neighbours that faiss finds on a GPU."""


class ExactSearch:
    def __init__(self, vectors: np.ndarray, device: torch.device = CPU) -> None:
        fits = device.type == "cuda" and vectors.nbytes < torch.cuda.mem_get_info(device)[0] / 2
        self.vectors, self.device = viewed(vectors).to(device if fits else CPU), device

    def __call__(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The best cosines of each unit query, and their rows. Ties go to the lower row."""
        found = [self._search(block, k) for block in queries.to(self.device).split(QUERY_BLOCK)]
        return torch.cat([scores for scores, _ in found]).cpu(), torch.cat([rows for _, rows in found]).cpu()

    def _search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        best, rows = queries[:, :0], queries[:, :0].long()
        copied = self.vectors.device != self.device or len(queries) >= MANY_QUERIES
        for block in row_blocks(len(self.vectors), max(len(queries), self.vectors.shape[1] if copied else 1)):
            scores = _cosines(queries, self.vectors[block].to(self.device))
            chosen = stable_topk(scores, k)
            best, rows = torch.cat([best, scores.gather(1, chosen)], 1), torch.cat([rows, block.start + chosen], 1)
            kept = stable_topk(best, k)
            best, rows = best.gather(1, kept), rows.gather(1, kept)
        return best, rows


def _cosines(queries: Tensor, vectors: Tensor) -> Tensor:
    if queries.is_cpu and len(queries) < MANY_QUERIES:
        # For a few queries memory is the limit, and on AMD processors only NumPy's BLAS reaches it.
        return torch.from_numpy(queries.numpy() @ vectors.numpy().T)
    return dot_products(queries, vectors)


class FaissSearch:
    """faiss scans short codes of every row for a shortlist, which is then scored exactly.

    Indexes that visit only a few cells are no use across modalities, where a match is barely closer than a stranger.
    """

    def __init__(self, vectors: np.ndarray, device: torch.device = CPU, codes: Path | None = None) -> None:
        """`codes` is a file that `save` wrote for the first rows of `vectors`. On a GPU it is not needed."""
        self.faiss, self.vectors = import_faiss(), vectors
        self.on_gpu = device.type == "cuda" and self.faiss.get_num_gpus() > 0
        logger.info("Searching with faiss on the %s.", "GPU" if self.on_gpu else "CPU")
        if self.on_gpu:
            self.index = self._half_precision(device)
        else:
            self.index = self._read(codes) if codes and codes.exists() else self._trained()
        for block in row_blocks(len(vectors) - (done := self.index.ntotal), vectors.shape[1]):
            self.index.add(vectors[done:][block])

    def __call__(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        length, points = min(len(self.vectors), max(SHORTLIST, 10 * k)), queries.cpu().numpy()
        if self.on_gpu and k > GPU_MOST:
            return ExactSearch(self.vectors)(queries, k)
        if not self.on_gpu:
            # Scanner 15 shares the cells of one query among the threads, and 13 shares out the queries.
            self.index.nprobe, self.index.implem = self.index.nlist, 15 if len(points) < 4 else 13
        scores, rows = [], []
        for block in row_blocks(len(points), 16 * length):
            shortlists = self.index.search(points[block], min(length, GPU_MOST) if self.on_gpu else length)[1]
            for point, shortlist in zip(points[block], np.sort(shortlists), strict=True):
                # In NumPy and on this thread, since two pools of spinning workers would slow each other.
                exact = np.einsum("ij,j->i", self.vectors[shortlist], point)
                order = np.argsort(-exact, kind="stable")[:k]
                scores.append(exact[order])
                rows.append(shortlist[order])
        return torch.from_numpy(np.stack(scores)), torch.from_numpy(np.stack(rows))

    def save(self, path: Path) -> None:
        with replacing(path) as scratch, scratch.open("wb") as file:
            self.faiss.write_index(self.index, self.faiss.PyCallbackIOWriter(file.write))

    def _trained(self) -> Any:
        """Two bits a dimension. The inverted-file form scales its sums so that they cannot overflow."""
        count, width = self.vectors.shape
        index = self.faiss.index_factory(
            width, f"IVF8,PQ{width if width % 2 else width // 2}x4fs", self.faiss.METRIC_INNER_PRODUCT
        )
        index.train(np.ascontiguousarray(self.vectors[:: max(1, count // TRAINING_ROWS)]))
        return index

    def _read(self, path: Path) -> Any:
        try:
            with path.open("rb") as file:
                index = self.faiss.read_index(self.faiss.PyCallbackIOReader(file.read, 2**22))
        except RuntimeError:
            index = None
        if index is None or index.d != self.vectors.shape[1] or index.ntotal > len(self.vectors):
            raise UsageError(f"{path} is damaged. Delete it, and index any image again to rebuild it.")
        return index

    def _half_precision(self, device: torch.device) -> Any:
        options, self.resources = self.faiss.GpuIndexFlatConfig(), self.faiss.StandardGpuResources()
        options.device, options.useFloat16 = device.index, True
        return self.faiss.GpuIndexFlatIP(self.resources, self.vectors.shape[1], options)
