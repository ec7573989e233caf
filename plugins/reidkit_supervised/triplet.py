"""The triplet losses of AGW (Ye et al., TPAMI 2021) and CAJ (Ye et al., ICCV 2021)."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.losses import masked_mean, pair_masks, pairwise_distances
from reidkit.options import Weight


@dataclass(frozen=True)
class WeightedTriplet:
    """A triplet loss with no margin, in which every pair counts and the hard ones count most.

    For each of the (N, width) features, let g be its mean distance to the positives under the weights softmax(d),
    less that to the negatives under softmax(-d). AGW's weighted regularisation triplet is the mean of softplus(g),
    and CAJ's enhanced squared difference is that of softplus(g |g|). Outliers take no part.
    """

    squared: bool = False
    """Whether it is CAJ's form. With `epsilon` 0, its first gradients are large enough to wreck a network under SGD."""
    epsilon: Weight = 0.0
    """This is added to the sum of exp(-d). The papers' formula has 0, and the authors' code has 1e-6.

    With 1e-6, negatives further than 14 lose their weight, and the squared loss can stall at its cap.
    """

    def __call__(self, features: Tensor, labels: Tensor) -> Tensor:
        distances = pairwise_distances(features)
        positive, negative = pair_masks(labels)
        # A finite fill keeps an outlier's row, which has no positive, free of NaN.
        lowest = torch.finfo(distances.dtype).min
        pulls = distances.masked_fill(~positive, lowest).softmax(dim=1)
        spare = math.log(self.epsilon) if self.epsilon else lowest
        pushes = F.pad((-distances).masked_fill(~negative, lowest), (0, 1), value=spare).softmax(dim=1)
        gaps = (distances * (pulls - pushes[:, :-1])).sum(dim=1)
        if self.squared:
            # The authors' cap, above which an anchor gives no gradient.
            gaps = gaps.sign() * gaps.square().clamp(max=88)
        return masked_mean(F.softplus(gaps), negative.any(dim=1))
