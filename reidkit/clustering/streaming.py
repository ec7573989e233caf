"""Features that stay where they are, and reach the device a piece at a time."""

import numpy as np
import torch
from torch import Tensor

from reidkit.utils.arrays import Array, as_tensor, matrix, row_blocks, viewed, widened
from reidkit.utils.distributed import current_world

Device = torch.device | str | None


class UnitRows:
    """Indexing gives unit rows of at least float32 on `device`, from features of any type on any device.

    The default device is the features' own, or this process's in a distributed run.
    """

    def __init__(self, features: Array, device: Device = None) -> None:
        # A read-only array, such as a mapped file, is not copied either.
        in_place = isinstance(features, np.ndarray) and features.flags.c_contiguous
        self.stored = viewed(np.asarray(features)) if in_place else as_tensor(features)
        world = current_world()
        self.device = torch.device(device or (world.device if world.size > 1 else self.stored.device))
        if self.stored.ndim != 2 or not self.stored.numel():
            matrix(self.stored, "features")  # It names the fault.
        self.width, self.dtype = self.stored.shape[1], torch.promote_types(self.stored.dtype, torch.float32)
        lengths = torch.empty(len(self), 1, dtype=self.dtype, device=self.device)
        for block in row_blocks(len(self), self.width, self.device):
            lengths[block] = widened(self.stored[block].to(self.device)).norm(dim=1, keepdim=True)
        if not lengths.isfinite().all():
            matrix(self.stored, "features")
        unit = (lengths - 1).abs().max() <= 8 * torch.finfo(self.dtype).eps
        self.lengths = None if unit else lengths.clamp(min=1e-12)

    @classmethod
    def of(cls, features: "Array | UnitRows", device: Device = None) -> "UnitRows":
        return features if isinstance(features, UnitRows) else cls(features, device)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, rows: range | Tensor) -> Tensor:
        """A stretch may be a view of the features. A flat tensor of row numbers always gives a copy."""
        where = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
        stored = self.stored
        piece = stored[where] if isinstance(where, slice) else stored.index_select(0, where.to(stored.device))
        piece = widened(piece.to(self.device))
        return piece if self.lengths is None else piece / self.lengths[where]
