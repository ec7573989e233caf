"""Accepting torch or NumPy arrays at the library's surface."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.errors import UsageError

Array = Tensor | np.ndarray
Integers = Array | Sequence[int]

BLOCK_ELEMENTS = 2**24
"""The size of the temporaries of blocked routines, which bounds their memory whatever the input."""


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    # torch refuses reversed views and warns about read-only ones.
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def widened(values: Array) -> Tensor:
    """A tensor of at least float32, through which gradients still flow."""
    tensor = values if isinstance(values, Tensor) else as_tensor(values)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def labels_for(rows: Tensor, labels: Integers) -> Tensor:
    """One label for each row, on the rows' device, with -1 for every negative one. No value is read back."""
    tensor = as_tensor(labels)
    if tensor.shape != rows.shape[:1] or tensor.is_floating_point():
        raise UsageError(f"labels must be {len(rows)} integers, not {tensor.dtype} of shape {tuple(tensor.shape)}.")
    return tensor.to(rows.device, torch.long).clamp(min=-1)


def viewed(values: np.ndarray) -> Tensor:
    """A tensor over the same memory, for an array that is too large to copy and is only read."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(values)


def like(given: Array, result: Tensor) -> Any:
    """The result as the kind of array that the caller gave."""
    return result if isinstance(given, Tensor) else result.cpu().numpy()


def integers(values: Integers, name: str, length: int | None = None) -> Tensor:
    try:
        tensor = as_tensor(values)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be integers, not {values!r:.60}.") from None
    if tensor.ndim != 1 or (length is not None and len(tensor) != length):
        wanted = "a flat list of integers" if length is None else f"{length} integers"
        raise UsageError(f"{name} must be {wanted}, not an array of shape {tuple(tensor.shape)}.")
    if tensor.is_floating_point() and not (tensor.frac() == 0).all():
        raise UsageError(f"{name} must be integers, but some are fractions, NaN or infinite.")
    return tensor.long()


def matrix(values: Array, name: str) -> Tensor:
    """A finite 2-D tensor, in float32 unless it was given in float64."""
    tensor = as_tensor(values)
    if tensor.ndim != 2 or tensor.numel() == 0:
        raise UsageError(f"{name} must be a non-empty 2-D array, not one of shape {tuple(tensor.shape)}.")
    tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
    if not torch.stack(tensor.aminmax()).isfinite().all():
        row = int((~tensor.isfinite()).any(dim=1).nonzero()[0])
        raise UsageError(f"{name} holds NaN or infinite values, first in row {row}.")
    return tensor


def unit_rows(values: Array, name: str = "features") -> Tensor:
    """Rows that are already unit are not copied."""
    rows = matrix(values, name)
    lengths = rows.norm(dim=1, keepdim=True)
    return rows if (lengths - 1).abs().max() <= 8 * torch.finfo(rows.dtype).eps else rows / lengths.clamp(min=1e-12)


def query_and_gallery(query: Array, gallery: Array) -> tuple[Tensor, Tensor]:
    """Both as unit rows, with the query's device and type."""
    queries, entries = unit_rows(query, "query"), unit_rows(gallery, "gallery")
    if queries.shape[1] != entries.shape[1]:
        raise UsageError(f"query has {queries.shape[1]} columns and gallery has {entries.shape[1]}.")
    return queries, entries.to(queries)


def products(rows: Tensor, columns: Tensor) -> Tensor:
    """`rows @ columns.T`, in their own precision even under autocast."""
    with torch.autocast(rows.device.type, enabled=False):
        return rows @ columns.T


def dot_products(rows: Tensor, columns: Tensor) -> Tensor:
    """The same, but faster on large matrices that need no gradient."""
    large = min(len(rows), len(columns)) >= 256 and rows.shape[1] >= 64
    if large and rows.is_cpu and rows.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # On AMD processors, oneDNN multiplies nearly twice as fast as the MKL behind `@`.
        with torch.autocast("cpu", enabled=False):
            return F.linear(rows.to_mkldnn(), columns.to_mkldnn()).to_dense()
    return products(rows, columns)


def stable_order(values: Tensor) -> Tensor:
    """Each row's columns from its lowest value up. Ties keep their order."""
    if not (values.is_cpu and values.dtype == torch.float32):
        return values.argsort(dim=1, stable=True)
    # NumPy's vectorised sort is several times faster than any argsort, so the column rides in the low bits of a key.
    bits = (values + 0.0).view(torch.int32)
    keys = (
        (bits ^ (bits >> 31 & 0x7FFFFFFF))
        .long()
        .bitwise_left_shift_(32)
        .bitwise_or_(torch.arange(values.shape[1], device=values.device))
    )
    keys.numpy().sort(axis=1)
    return keys.bitwise_and_(0xFFFFFFFF)


def stable_sort(values: Tensor) -> Tensor:
    """The order of a flat tensor of floats, or of integers from 0 up. Ties keep their order."""
    if values.is_floating_point():
        return stable_order(values[None])[0]
    shift = len(values).bit_length()
    if not (values.is_cpu and len(values)) or int(values.max()).bit_length() + shift > 63:
        return values.argsort(stable=True)
    keys = (values.numpy() << shift) | np.arange(len(values))
    keys.sort()
    return torch.from_numpy(keys).bitwise_and_(2**shift - 1)


def places_above(values: Tensor, floors: Tensor) -> Tensor:
    """The flat positions, ascending, at which `values > floors`."""
    if values.is_cpu:
        # NumPy takes a sixth of torch's time for both steps.
        return torch.from_numpy(np.flatnonzero(values.numpy() > floors.numpy()))
    return (values > floors).flatten().nonzero()[:, 0]


def stable_topk(scores: Tensor, k: int) -> Tensor:
    """The columns of each row's `k` highest scores, or all if there are fewer. Ties go to the lower column."""
    values, indices = scores.topk(min(k + 1, scores.shape[1]), dim=1)
    # topk breaks ties arbitrarily: order them by index, and sort in full the rare rows tied across the cut.
    by_index, order = indices.sort(dim=1)
    indices = by_index.gather(1, values.gather(1, order).argsort(dim=1, descending=True, stable=True))[:, :k]
    if k < scores.shape[1]:
        tied = values[:, k - 1] == values[:, k]
        indices[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, :k]
    return indices


def expand_ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For all the ranges laid end to end: the range that each position belongs to, and the position."""
    owners = torch.repeat_interleave(lengths)
    shifts = (starts - lengths.cumsum(0) + lengths).index_select(0, owners)
    return owners, shifts.add_(torch.arange(len(owners), device=starts.device))


def block_elements(device: torch.device | None = None) -> int:
    """A GPU needs large blocks to stay busy. A CPU does better with those that stay in its cache."""
    return max(1, BLOCK_ELEMENTS // 4) if device is not None and device.type == "cpu" else BLOCK_ELEMENTS


def row_blocks(rows: int, width: int, device: torch.device | None = None) -> Iterator[slice]:
    """Slices that cover `rows`, each of which spans at most `block_elements` at this width."""
    step = max(1, block_elements(device) // max(1, width))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def evenly(count: int, most: int) -> Tensor:
    """Return up to `most` rows, spread evenly over range(count)."""
    return torch.arange(min(count, most)) * count // min(count, most)
