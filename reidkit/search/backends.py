"""The rows of a large array that are most similar to a query. The array may be memory-mapped."""

import logging
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.utils.arrays import dot_products, row_blocks, stable_topk, viewed
from reidkit.utils.extras import import_faiss

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
QUERY_BLOCK, MANY_QUERIES = 1024, 256
SHORTLIST = 400
TRAINING_ROWS = 4_000
GPU_MOST = 2048
"""The most neighbours that faiss finds on a GPU."""
GPU_SCRATCH = 2**31
"""Bytes for faiss's working memory on a GPU, of which it takes up to 1.5 GiB at the start."""


class ExactSearch:
    def __init__(self, vectors: np.ndarray, device: torch.device = CPU) -> None:
        fits = device.type == "cuda" and vectors.nbytes < torch.cuda.mem_get_info(device)[0] / 2
        self.vectors, self.device = viewed(vectors).to(device if fits else CPU), device

    def __call__(self, queries: Tensor, k: int, allowed: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """The best cosines of each unit query, and their rows. Ties go to the lower row.

        `allowed` is a mask over the rows, of which at least `k` are true.
        """
        found = [self._search(block, k, allowed) for block in queries.to(self.device).split(QUERY_BLOCK)]
        return torch.cat([scores for scores, _ in found]).cpu(), torch.cat([rows for _, rows in found]).cpu()

    def _search(self, queries: Tensor, k: int, allowed: np.ndarray | None) -> tuple[Tensor, Tensor]:
        best, rows = queries[:, :0], queries[:, :0].long()
        copied = self.vectors.device != self.device or len(queries) >= MANY_QUERIES
        for block in row_blocks(len(self.vectors), max(len(queries), self.vectors.shape[1] if copied else 1)):
            scores = _cosines(queries, self.vectors[block].to(self.device))
            if allowed is not None:
                scores.masked_fill_(torch.from_numpy(~allowed[block]).to(self.device), -torch.inf)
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


class ScreenedSearch:
    """Exact search that reads a quarter of the bytes, which are all that one query waits for.

    It scans a copy of the rows in int8. Rounding moves a cosine by no more than a known amount, so only the rows
    that come that close to the best are scored in float32.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        # torch's kernel reads whole registers.
        self.codes = torch.zeros(0, -(-vectors.shape[1] // 64) * 64, dtype=torch.int8)
        self.scales, self.error = torch.zeros(0, dtype=torch.bfloat16), 0.0
        self.update(vectors, np.arange(len(vectors)))

    def update(self, vectors: np.ndarray, changed: np.ndarray) -> None:
        """Round the rows that are new or have changed."""
        self.vectors, width = vectors, vectors.shape[1]
        if (lacking := len(vectors) - len(self.codes)) > 0:
            room = lacking + len(self.codes) // 8
            self.codes, self.scales = F.pad(self.codes, (0, 0, 0, room)), F.pad(self.scales, (0, room))
        for block in row_blocks(len(changed), 16 * width, CPU):
            places, rows = torch.from_numpy(changed[block]), torch.from_numpy(vectors[changed[block]]).nan_to_num_()
            scales = (rows.abs().amax(dim=1, keepdim=True) / 126).clamp(min=1e-12).bfloat16()
            codes = (rows / scales).round_()
            self.codes[places, :width], self.scales[places] = codes.to(torch.int8), scales[:, 0]
            self.error = max(self.error, float((rows - codes * scales).norm(dim=1).max()))

    def __call__(self, queries: Tensor, k: int, allowed: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        count, found = len(self.vectors), []
        for query in queries:
            padded = F.pad(query, (0, self.codes.shape[1] - len(query)))
            rounded = padded.bfloat16()
            rough = torch._weight_int8pack_mm(rounded[None], self.codes[:count], self.scales[:count])[0].float().numpy()
            if allowed is not None:
                rough -= np.float32(4) * ~allowed
            # By Cauchy-Schwarz, for the rows and for the query. The result is rounded to bfloat16 as well.
            error = 1.1 * (self.error + float((padded - rounded).norm()) + 2**-8)
            best = np.flatnonzero(rough >= np.partition(rough, -min(k, count))[-min(k, count)])
            least = rescored(self.vectors, query.numpy(), best, k)[0][-1]
            found.append(rescored(self.vectors, query.numpy(), np.flatnonzero(rough >= least - error), k))
        return _stacked(found)


class FaissSearch:
    """faiss scans short codes of every row for a shortlist, which is then scored exactly.

    Indexes that visit only a few cells are no use across modalities, where a match is barely closer than a stranger.
    """

    def __init__(
        self, vectors: np.ndarray, device: torch.device = CPU, *, rows: np.ndarray | None = None, index: Any = None
    ) -> None:
        """On the CPU, only `rows` are coded, or `index` holds the codes already. A GPU holds every row in float16."""
        self.faiss, self.vectors, self.device, self.index = import_faiss(), vectors, device, index
        self.on_gpu = faiss_runs_on(device)
        if self.on_gpu:
            self.index = self._half_precision(device)
        elif index is None:
            rows = np.arange(len(vectors)) if rows is None else rows
            self.index = self._trained(vectors[rows[:: max(1, len(rows) // TRAINING_ROWS)]])
            self.update(vectors, rows, rows[:0])

    def update(self, vectors: np.ndarray, changed: np.ndarray, freed: np.ndarray) -> None:
        """Erase the codes of all these rows, and code the changed ones anew."""
        self.vectors, gone = vectors, np.zeros(len(vectors), bool)
        gone[changed] = gone[freed] = True
        if gone.any() and self.index.remove_ids(self._selector(gone)):
            self._clear_padding()
        for block in row_blocks(len(changed), vectors.shape[1]):
            self.index.add_with_ids(vectors[changed[block]], changed[block])

    def __call__(
        self, queries: Tensor, k: int, allowed: np.ndarray | None = None, shortlist: int | None = None
    ) -> tuple[Tensor, Tensor]:
        length, points = min(len(self.vectors), max(SHORTLIST, shortlist or 10 * k)), queries.cpu().numpy()
        if self.on_gpu and (self.index is None or k > GPU_MOST or allowed is not None):
            return ExactSearch(self.vectors, self.device)(queries, k, allowed)
        options = None
        if not self.on_gpu:
            # Scanner 15 shares the cells of one query among the threads, and 13 shares out the queries.
            self.index.implem, selector = (
                15 if len(points) < 4 else 13,
                None if allowed is None else self._selector(allowed),
            )
            options = self.faiss.SearchParametersIVF(nprobe=self.index.nlist, sel=selector)
        found = []
        for block in row_blocks(len(points), 16 * length):
            _, lists = self.index.search(
                points[block], min(length, GPU_MOST) if self.on_gpu else length, params=options
            )
            for point, rows in zip(points[block], np.sort(lists), strict=True):
                found.append(rescored(self.vectors, point, rows[rows >= 0], k))
        return _stacked(found)

    def _selector(self, mask: np.ndarray) -> Any:
        return self.faiss.IDSelectorBitmap(np.packbits(mask, bitorder="little"))

    def _clear_padding(self) -> None:
        """faiss leaves removed codes in the unused end of each cell's last block."""
        cells, packer = self.index.invlists, self.index.get_CodePacker()
        zeros = np.zeros(packer.code_size, np.uint8)
        for cell in range(self.index.nlist):
            size = cells.list_size(cell)
            for place in range(size, size + -size % packer.nvec):
                packer.pack_1_c(self.faiss.swig_ptr(zeros), place, cells.get_codes(cell))

    def _trained(self, sample: np.ndarray) -> Any:
        """Two bits a dimension. The inverted-file form scales its sums so that they cannot overflow."""
        width = sample.shape[1]
        index = self.faiss.index_factory(
            width, f"IVF8,PQ{width if width % 2 else width // 2}x4fs", self.faiss.METRIC_INNER_PRODUCT
        )
        index.train(np.ascontiguousarray(sample))
        return index

    def _half_precision(self, device: torch.device) -> Any:
        """Every row on the GPU, or None if they do not fit."""
        # faiss allocates outside torch's cache, and copies its rows whenever it grows.
        torch.cuda.empty_cache()
        cause = "too little of its memory is free"
        if self.vectors.nbytes + GPU_SCRATCH <= torch.cuda.mem_get_info(device)[0]:
            try:
                options, resources = self.faiss.GpuIndexFlatConfig(), self.faiss.StandardGpuResources()
                options.device, options.useFloat16 = device.index, True
                index = self.faiss.GpuIndexFlatIP(resources, self.vectors.shape[1], options)
                for block in row_blocks(*self.vectors.shape):
                    index.add(self.vectors[block])
                self.resources = resources
                return index
            except (RuntimeError, MemoryError) as error:
                cause = str(error).partition("\n")[0]
        logger.warning("faiss cannot hold the index on %s: %s. It is searched exactly, in blocks.", device, cause)
        return None


def faiss_runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and import_faiss().get_num_gpus() > 0


def rescored(vectors: np.ndarray, query: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The best true cosines among ascending `rows`, and their rows."""
    # In NumPy and on this thread, since two pools of spinning workers would slow each other.
    cosines = np.concatenate(
        [np.einsum("ij,j->i", vectors[rows[start : start + 512]], query) for start in range(0, len(rows), 512)]
    )
    order = np.argsort(-cosines, kind="stable")[:k]
    return cosines[order], rows[order]


def _stacked(found: list[tuple[np.ndarray, np.ndarray]]) -> tuple[Tensor, Tensor]:
    scores, rows = (torch.from_numpy(np.stack(each)) for each in zip(*found, strict=True))
    return scores, rows
