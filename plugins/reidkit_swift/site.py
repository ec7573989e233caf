"""What a fit knows of the training images."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from reidkit.labeling import Constraints

BLOCK = 256


class Site(NamedTuple):
    """One row for each training image, the visible ones first. All stay on the CPU."""

    cells: Tensor
    """(N, cells, channels): the backbone's features, in float16."""
    infrared: Tensor
    cameras: Tensor
    """No camera has images of both modalities."""
    constraints: Constraints

    @property
    def domains(self) -> Tensor:
        """The gap that the model has to cross: between the modalities or, with only one, between the cameras."""
        return self.infrared.long() if self.infrared.any() else self.cameras

    def blocks(self, rows: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the cells and the infrared mask of these rows, a few at a time."""
        return ((self.cells[block].to(device), self.infrared[block].to(device)) for block in rows.split(BLOCK))
