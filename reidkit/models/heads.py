"""Heads, which turn a backbone's feature maps into one vector for each image, and centring by modality."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from reidkit.errors import UsageError

PoolingName = Literal["average", "max", "gem", "learned_gem"]
Tokens = Literal["patches", "class", "both"]


class Head(nn.Module):
    """The part of an encoder between its backbone and its BNNeck.

    A head treats each row on its own, since in distributed training it sees only its process's part of the batch.
    It runs outside autocast, and is traced for CUDA graphs and ONNX, so it must not branch on a tensor's values.
    """

    width: int
    """The length of the vectors that it returns."""

    def forward(self, maps: Sequence[Tensor], infrared: Tensor) -> Tensor:
        """Return float32 vectors (N, width) for the chosen layers' maps and the boolean (N,) mask of infrared rows.

        Each map is (N, C, H, W), and may be in half precision. Class tokens come last, as maps of (N, C, 1, 1).
        """
        raise NotImplementedError


class PoolingHead(Head):
    """Pools each cell of a grid over each map, and concatenates the results, map by map and then row by row.

    `widths` are the maps' channels, and the last `class_tokens` of the maps are taken as they are. A grid of one
    column gives the horizontal stripes of PCB (Sun et al., ECCV 2018). GeM is mean(x ** p) ** (1 / p) over the
    positive part of x (Radenović et al., TPAMI 2018), with p = 3, which `learned_gem` trains.
    """

    def __init__(
        self,
        widths: Sequence[int],
        pooling: PoolingName = "average",
        grid: tuple[int, int] = (1, 1),
        class_tokens: int = 0,
    ) -> None:
        super().__init__()
        self.pooling, self.grid, self.spatial = pooling, grid, len(widths) - class_tokens
        self.width = sum(widths[: self.spatial]) * grid[0] * grid[1] + sum(widths[self.spatial :])
        self.power = nn.Parameter(torch.tensor(3.0)) if pooling == "learned_gem" else 3.0

    def forward(self, maps: Sequence[Tensor], infrared: Tensor) -> Tensor:
        parts = [self._pool(cell) for each in maps[: self.spatial] for cell in _cells(each.float(), *self.grid)]
        parts += [token.flatten(1).float() for token in maps[self.spatial :]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _pool(self, maps: Tensor) -> Tensor:
        if self.pooling == "average":
            return average(maps)
        if self.pooling == "max":
            return maps.amax(dim=(2, 3))
        return average(maps.clamp(min=1e-6) ** self.power) ** (1 / self.power)


class ModalityCentring(nn.Module):
    """Subtracts from each row of (N, width) features the running mean of its modality.

    In training mode each batch first updates the means, which are a plain average over the first 1 / `momentum`
    batches and an exponential one afterwards. A modality that has not been seen yet takes the other's mean.
    """

    def __init__(self, width: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum = momentum
        self.means, self.batches = nn.Buffer(torch.zeros(2, width)), nn.Buffer(torch.zeros(2, 1))

    def forward(self, features: Tensor, infrared: Tensor, *, update: bool = True) -> Tensor:
        if self.training and update:
            self._update(features.detach(), infrared)
        return features - self.means[infrared.long()]

    def _update(self, features: Tensor, infrared: Tensor) -> None:
        members = torch.stack([~infrared, infrared])[..., None]
        counts = members.sum(dim=1)
        self.batches.add_(counts > 0)
        share = (counts > 0) * (1 / self.batches.clamp(min=1)).clamp(min=self.momentum)
        means = self.means.lerp((members * features).sum(dim=1) / counts.clamp(min=1), share)
        self.means.copy_(means.where(self.batches > 0, means.flip(0)))


def average(maps: Tensor) -> Tensor:
    """The float32 mean (N, C) over the positions of (N, C, H, W) maps."""
    # In this order the gradient comes back channels-last, with no copy of the whole map.
    return maps.permute(0, 2, 3, 1).mean(dim=(1, 2)).float()


def _cells(maps: Tensor, rows: int, columns: int) -> Iterator[Tensor]:
    """The cells of adaptive pooling, which ONNX has only for sizes that divide evenly."""
    height, width = maps.shape[2:]
    if rows > height or columns > width:
        raise UsageError(
            f"A feature map of {height}x{width} cannot be cut into {rows}x{columns} cells. "
            "Lower model.stripes or model.columns, or raise data.size."
        )
    for row in range(rows):
        for column in range(columns):
            yield maps[:, :, _span(row, rows, height), _span(column, columns, width)]


def _span(index: int, count: int, length: int) -> slice:
    return slice(index * length // count, -(-(index + 1) * length // count))
