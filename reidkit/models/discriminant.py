"""A head whose matrices are fitted in closed form, and not by gradient steps."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.models.heads import Head

ROWS, COLUMNS = 8, 4
CELLS = ROWS * COLUMNS
MASKS, CHANNELS = 12, 128
"""The most combinations of cells, and of channels, that a layer keeps."""


class DiscriminantHead(Head):
    """Finds the person on a grid of cells, pools the cells under a few masks, and projects the result.

    Each step is a method of its own, so that a fit can run the backbone once and keep the cells. Until it is fitted,
    the head is a random projection of stripes and quarters.
    """

    def __init__(self, widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.widths, self.width = list(widths), width
        self.locator, self.offsets = nn.Buffer(torch.zeros(CELLS * widths[-1], 3)), nn.Buffer(torch.zeros(2, 3))
        self.means = nn.Buffer(torch.zeros(2, CELLS, sum(widths)))
        self.poolings = [LayerPooling(each) for each in widths]
        self.layers = nn.ModuleList(self.poolings)
        described = sum(MASKS * min(each, CHANNELS) for each in widths)
        self.projection = nn.Buffer(torch.randn(described, width) / width**0.5)

    def forward(self, maps: Sequence[Tensor], infrared: Tensor) -> Tensor:
        return self.describe(self.align(self.cells(maps), infrared)) @ self.projection

    def cells(self, maps: Sequence[Tensor]) -> Tensor:
        """Average each (N, C, H, W) map over the grid, and join the layers' channels into (N, cells, channels)."""
        grids = (cell_masks(ROWS, COLUMNS, *each.shape[2:], device=each.device) for each in maps)
        return torch.cat([grid @ each.float().flatten(2).mT for grid, each in zip(grids, maps, strict=True)], dim=2)

    def landmarks(self, cells: Tensor) -> Tensor:
        """The deepest layer's unit cells, as the (N, cells x channels) rows that the locator reads."""
        return F.normalize(cells[..., -self.widths[-1] :].float(), dim=2).flatten(1)

    def align(self, cells: Tensor, infrared: Tensor) -> Tensor:
        """Resample the cells over the person's box, make each layer's unit, and subtract the modality's mean."""
        across, down, zoom = (self.landmarks(cells) @ self.locator - self.offsets[infrared.long()]).unbind(dim=1)
        scale = zoom.clamp(-1, 1).exp()
        moved = _outer(_resampling(ROWS, down, scale), _resampling(COLUMNS, across, scale)) @ cells.float()
        units = torch.cat([F.normalize(layer, dim=2) for layer in moved.split(self.widths, dim=2)], dim=2)
        return units - self.means[infrared.long()]

    def describe(self, aligned: Tensor) -> Tensor:
        """Pool aligned cells into one unit row for each image."""
        pooled = [pool(layer) for pool, layer in zip(self.poolings, aligned.split(self.widths, dim=2), strict=True)]
        return F.normalize(torch.cat(pooled, dim=1), dim=1)


class LayerPooling(nn.Module):
    """One layer's `masks @ cells @ channels`, flattened and scaled to the length `weight`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.masks = nn.Buffer(torch.cat([cell_masks(ROWS, 1), cell_masks(2, 2)]))
        self.channels = nn.Buffer(nn.init.orthogonal_(torch.empty(width, min(width, CHANNELS))))
        self.weight = nn.Buffer(torch.ones(()))

    def forward(self, cells: Tensor) -> Tensor:
        return self.weight * F.normalize((self.masks @ cells @ self.channels).flatten(1), dim=1)


def cell_masks(
    rows: int, columns: int, height: int = ROWS, width: int = COLUMNS, *, device: torch.device | None = None
) -> Tensor:
    """The (rows x columns, height x width) matrix that averages a map's positions over each cell of a grid."""

    def averaging(count: int, length: int) -> Tensor:
        edges, starts = torch.arange(count + 1, device=device) * (length / count), torch.arange(length, device=device)
        return (edges[1:, None].minimum(starts + 1) - edges[:-1, None].maximum(starts)).clamp(min=0) * (count / length)

    return _outer(averaging(rows, height), averaging(columns, width))


def _resampling(count: int, shift: Tensor, scale: Tensor) -> Tensor:
    """Linear interpolation along one side, as (N, count, count). A shift is in half sides."""
    places, middle = torch.arange(count, device=shift.device), (count - 1) / 2
    sources = middle + (places - middle) * scale[:, None] + shift[:, None] * (count / 2)
    return (1 - (sources.clamp(0, count - 1)[:, :, None] - places).abs()).clamp(min=0)


def _outer(vertical: Tensor, horizontal: Tensor) -> Tensor:
    """The Kronecker product over the last two axes."""
    return (vertical[..., :, None, :, None] * horizontal[..., None, :, None, :]).flatten(-2).flatten(-3, -2)
