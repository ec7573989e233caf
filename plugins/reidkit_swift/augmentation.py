"""Images as some other monochrome camera might have taken them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.options import Fraction


class RandomSensor(nn.Module):
    """Gives each image from 0 to 1 its own spectral response, gamma, contrast, blur and noise.

    A share `inverted` become negatives, since what is dark by day may be bright in a thermal image.
    """

    def __init__(self, inverted: Fraction = 0.15) -> None:
        super().__init__()
        self.inverted = inverted

    def forward(self, images: Tensor) -> Tensor:
        def uniform(low: float, high: float, channels: int = 1) -> Tensor:
            return images.new_empty(len(images), channels, 1, 1).uniform_(low, high)

        response = F.normalize(uniform(0.01, 1, channels=3) ** 3, p=1)
        grey = (images * response).sum(dim=1, keepdim=True).clamp(min=1e-3) ** uniform(-0.5, 0.5).exp()
        grey = torch.where(uniform(0, 1) < self.inverted, 1 - grey, grey)
        grey = grey.mean(dim=(2, 3), keepdim=True).lerp(grey, uniform(-0.4, 0.3).exp()) + uniform(-0.1, 0.1)
        grey = grey.lerp(F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False), uniform(0, 1))
        return (grey + uniform(0, 0.03) * torch.randn_like(grey)).clamp(0, 1).expand_as(images)
