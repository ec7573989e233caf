"""AGW's non-local block (Ye et al., TPAMI 2021)."""

import torch
from torch import Tensor, nn


class NonLocal(nn.Module):
    """AGW's non-local block on (N, C, H, W) maps (Ye et al., TPAMI 2021).

    With no softmax the sum over positions factors out, so there is no position-by-position matrix.
    """

    def __init__(self, channels: int, width: int = 1) -> None:
        super().__init__()
        self.project = nn.Conv2d(channels, 3 * width, 1)
        self.restore = nn.Conv2d(width, channels, 1)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, maps: Tensor) -> Tensor:
        queries, keys, values = self.project(maps).float().chunk(3, dim=1)
        summary = (keys[:, :, None] * values[:, None]).mean(dim=(3, 4), keepdim=True)
        attended = (queries[:, :, None] * summary).sum(dim=1)
        # Strides as of a channels-last tensor even at width 1, so that the wide output is channels-last too.
        return maps + self.norm(self.restore(attended.clone(memory_format=torch.channels_last)))
