"""Fitting the head's masks, channels and projection to pseudo-labels, each by one eigendecomposition."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.labels import cluster_count, group_means, thinned
from reidkit.models import DiscriminantHead
from reidkit.models.discriminant import CELLS, COLUMNS, ROWS, cell_masks
from reidkit.utils.arrays import evenly
from reidkit_swift.site import Site

GAP_WEIGHT = 0.5
"""Of the differences between a person's visible and infrared means, beside the scatter within their class."""
RIDGE_RANK = 1024
"""The projection's ridge is the mean eigenvalue that the scatter would have at this width."""
MOST_IMAGES, FEWEST_EACH = 4096, 4
MOST_COMPARED = 1024
FEWEST_LINKS = 2


class Sample(NamedTuple):
    """Labelled images. Their number is bounded, and so is the cost of a fit."""

    aligned: Tensor
    labels: Tensor
    domains: Tensor
    infrared: Tensor

    @classmethod
    def draw(cls, head: DiscriminantHead, site: Site, labels: Tensor, most: int = MOST_IMAGES) -> "Sample":
        """Take a few images of each class from each domain, and then an even share of the classes."""
        rows = (labels >= 0).nonzero()[:, 0]
        keys, groups = (labels * (site.domains.max() + 1) + site.domains)[rows].unique(return_inverse=True)
        rows = rows[thinned(groups, max(FEWEST_EACH, most // len(keys)))]
        classes = labels[rows].unique()
        rows = rows[torch.isin(labels[rows], classes[evenly(len(classes), max(2, len(classes) * most // len(rows)))])]
        aligned = torch.cat([head.align(*block) for block in site.blocks(rows, head.means.device)])
        known = labels[rows].unique(return_inverse=True)[1], site.domains[rows], site.infrared[rows]
        return cls(aligned, *(each.to(aligned.device) for each in known))

    def part(self, rows: Tensor) -> "Sample":
        return Sample(
            self.aligned[rows], self.labels[rows].unique(return_inverse=True)[1], *(each[rows] for each in self[2:])
        )

    def linked(self) -> Tensor:
        """Return whether each class has images of both modalities."""
        halves = (2 * self.labels + self.infrared).bincount(minlength=2 * cluster_count(self.labels))
        return halves.view(-1, 2).all(dim=1)

    def scatter(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return rows whose outer products sum to the scatter within the classes, and the classes' means."""
        count = cluster_count(self.labels)
        means = group_means(values, self.labels, count)
        halves = group_means(values, 2 * self.labels + self.infrared, 2 * count).unflatten(0, (count, 2))
        gaps = halves[self.linked()].diff(dim=1)[:, 0]
        within = (values - means[self.labels]).div_(len(values) ** 0.5)
        return torch.cat([within, gaps * (GAP_WEIGHT / max(1, len(gaps))) ** 0.5]), means

    def separation(self, cosines: Tensor, *, strictly_across: bool = False) -> float:
        """Return d', the gap between one person's cosines and different people's, across the domains if possible."""
        same, across = self.labels[:, None] == self.labels, self.domains[:, None] != self.domains
        enough = len(self.labels[(same & across).any(dim=1)].unique()) >= FEWEST_LINKS
        pairs = across if enough else ~torch.eye(len(same), dtype=torch.bool, device=same.device)
        right, wrong = cosines[pairs & same], cosines[pairs & ~same]
        if min(len(right), len(wrong)) < 2 or (strictly_across and not enough):
            return 0.0
        return float((right.mean() - wrong.mean()) / ((right.var() + wrong.var()) / 2 + 1e-12).sqrt())


def set_stripes(head: DiscriminantHead, aligned: Tensor) -> None:
    """Before there are labels: stripes and quarters, over each layer's principal channels."""
    for pool, cells in zip(head.poolings, aligned.split(head.widths, dim=2), strict=True):
        pool.masks.copy_(torch.cat([cell_masks(ROWS, 1), cell_masks(2, 2)]))
        pool.channels.copy_(_eigen(_gram(pool.masks @ cells))[1][:, -pool.channels.shape[1] :])
        pool.weight.fill_(1)


def fit_pooling(head: DiscriminantHead, sample: Sample) -> None:
    """Two-dimensional LDA (Ye et al., NIPS 2004): first over the cells, which gives the masks, then the channels.

    Every channel is a sample for the masks, and every mask for the channels, so a few people are enough to fit them.
    """
    for pool, cells in zip(head.poolings, sample.aligned.split(head.widths, dim=2), strict=True):
        within, between = sample.scatter(cells)
        pool.masks.copy_(_discriminants(within.mT, between.mT, len(pool.masks), power=0.5).T)
        pool.channels.copy_(_discriminants(pool.masks @ within, pool.masks @ between, pool.channels.shape[1], 0.25))


def fit_projection(head: DiscriminantHead, sample: Sample) -> None:
    """Keep the principal components, and whiten them by the scatter within the classes, as KISSME and XQDA do."""
    described = head.describe(sample.aligned)
    basis, within = principal_axes(described, head.width), sample.scatter(described)[0]
    values, vectors = _eigen(_gram(within @ basis))
    # With hardly a link, whitening would stretch the very directions in which the modalities differ.
    caution = 1 + 20 / (1 + sample.linked().sum()) ** 2 * sample.infrared.any()
    whitening = vectors * (values + caution * within.square().sum() / RIDGE_RANK + 1e-12).rsqrt()
    head.projection.zero_()[:, : basis.shape[1]] = basis @ whitening


def layer_cosines(head: DiscriminantHead, sample: Sample) -> Tensor:
    """Return the (N, N, layers) cosines of the images' pooled cells, with each layer on its own."""
    layers = zip(head.poolings, sample.aligned.split(head.widths, dim=2), strict=True)
    return torch.stack([each @ each.T for each in (F.normalize(pool(cells), dim=1) for pool, cells in layers)], dim=2)


def principal_axes(rows: Tensor, width: int) -> Tensor:
    return torch.svd_lowrank(rows, min(width, *rows.shape), niter=1)[2]


def column_share(head: DiscriminantHead) -> float:
    """Return how far the masks are a grid and not stripes: the share of their energy that varies along a row."""
    masks = torch.cat([F.normalize(pool.masks.view(1, -1)) for pool in head.poolings]).view(
        -1, CELLS // COLUMNS, COLUMNS
    )
    return float((masks - masks.mean(dim=2, keepdim=True)).square().sum() / len(head.poolings))


def _discriminants(within: Tensor, between: Tensor, count: int, power: float) -> Tensor:
    """The directions along which classes differ most for their spread, each scaled by a power of that ratio."""
    values, vectors = _eigen(_gram(within))
    whitening = vectors * (values + values.mean() + 1e-12).rsqrt()
    ratios, directions = _eigen(whitening.T @ _gram(between) @ whitening)
    scaled = whitening @ directions[:, -count:] * ratios[-count:] ** power
    return scaled / scaled.norm().clamp(min=1e-12)


def _gram(rows: Tensor) -> Tensor:
    flat = rows.flatten(0, -2)
    return flat.T @ flat


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    # In float32 the solver can fail to converge on the many zero eigenvalues of a small set.
    values, vectors = torch.linalg.eigh(matrix.double())
    return values.clamp(min=0).float(), vectors.float()
