"""Global pooling of feature maps. The result is float32, whatever the precision of the map."""

from typing import Literal

import torch
from torch import Tensor, nn

PoolingName = Literal["average", "max", "gem", "learned_gem"]


def average(maps: Tensor) -> Tensor:
    # In this order the gradient comes back channels-last, with no copy of the whole map.
    return maps.permute(0, 2, 3, 1).mean(dim=(1, 2)).float()


class Pooling(nn.Module):
    """GeM (Radenović et al., TPAMI 2018) has the power 3, which `learned_gem` trains."""

    def __init__(self, name: PoolingName) -> None:
        super().__init__()
        self.name = name
        self.power = nn.Parameter(torch.tensor(3.0)) if name == "learned_gem" else 3.0

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps.float()
        if self.name == "average":
            return average(maps)
        if self.name == "max":
            return maps.amax(dim=(2, 3))
        return average(maps.clamp(min=1e-6) ** self.power) ** (1 / self.power)
