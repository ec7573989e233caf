"""Matching a run's clusters by features that were not fitted to its links, since a model confirms its own mistakes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.augmentation import LUMA
from reidkit.config import Experiment
from reidkit.data import ImageSet
from reidkit.inference import embed
from reidkit.labeling import Dbscan
from reidkit.labels import cluster_count, group_means, thinned
from reidkit.models import Architecture, Backbone, Encoder
from reidkit.models.heads import Head
from reidkit.models.timm_backbone import TimmBackbone
from reidkit.models.weights import load_weights
from reidkit.utils.arrays import evenly

GRIDS = ((8, 1), (2, 2))
"""Stripes and quarters."""
RESIDUALS, NUISANCES = 1024, 96
CLUSTERED = 2000


class Side(NamedTuple):
    """Some images of each of a set of clusters: their (N,) rows in `images`, and their clusters, numbered from 0."""

    images: ImageSet
    rows: Tensor
    labels: Tensor

    def where(self, kept: Tensor) -> "Side":
        return Side(self.images, self.rows[kept], self.labels[kept])

    def among(self, clusters: Tensor) -> "Side":
        """Keep these clusters, numbered in this order."""
        numbers = torch.full((cluster_count(self.labels),), -1)
        numbers[clusters] = torch.arange(len(clusters))
        return self._replace(labels=numbers[self.labels]).where(numbers[self.labels] >= 0)

    def thinned(self, most: int) -> "Side":
        return self.where(thinned(self.labels, most))

    def subset(self, *, grey: bool = False) -> ImageSet:
        whole = self.images
        pixels = whole.pixels[self.rows.to(whole.pixels.device)]
        for block in pixels.split(256) if grey else ():
            block.copy_((block.float() @ torch.tensor(LUMA, device=block.device)).round()[..., None])
        return ImageSet(pixels, whole.cameras[self.rows], whole.modality, whole.device)


class CellHead(Head):
    """Averages each map over the cells of each grid, and gives every cell, and then every grid, unit length."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.width = sum(widths) * sum(rows * columns for rows, columns in GRIDS)

    def forward(self, maps: Sequence[Tensor], infrared: Tensor) -> Tensor:
        cells = (F.normalize(F.adaptive_avg_pool2d(each.float(), grid)) for each in maps for grid in GRIDS)
        return torch.cat([F.normalize(each.flatten(1)) for each in cells], dim=1)


def witness(experiment: Experiment) -> Encoder:
    """Build an encoder of the starting weights' middle layers, which cross the modalities far better than the last."""
    backbone = experiment.backbone()
    layers = _middle_layers(backbone, experiment.last_procedure.model.layers)
    backbone.select(layers, "patches")
    load_weights(backbone, experiment.weights)
    encoder = Encoder(backbone, Architecture(layers=layers, neck="none")).use(experiment.runtime)
    encoder.pooling = CellHead([backbone.widths[place] for place in encoder.chosen])
    return encoder.to(experiment.runtime.device)


def own_clusters(encoder: Encoder, images: ImageSet, people: int) -> Tensor:
    """Cluster enough of the images for about this many people, and return labels that are -1 for all others."""
    rows, labels = evenly(len(images), max(CLUSTERED, 10 * people)), torch.full((len(images),), -1)
    features = embed(encoder, Side(images, rows, rows).subset(grey=True)).nan_to_num_()
    clusterer = Dbscan(k1=12, k2=3, eps=0.5, min_samples=3)
    labels[rows] = clusterer.clusters(F.normalize(features - features.mean(dim=0)), clusterer.eps).cpu()
    return labels


def whitened_centroids(features: Sequence[Tensor], labels: Sequence[Tensor]) -> list[Tensor]:
    """Return each side's centred centroids, less the directions in which the images of one cluster differ most.

    Those are mostly the box's position and the pose. They are found within each side, so they owe nothing to a link.
    """
    centres, residuals = [], []
    for rows, owners in zip(features, labels, strict=True):
        means = group_means(rows, owners, cluster_count(owners))
        some = slice(None, None, -(-2 * len(rows) // RESIDUALS))
        residuals.append(rows[some] - means[owners[some]])
        centres.append(means - rows.mean(dim=0))
    scatter = torch.cat(residuals)
    variances, vectors = torch.linalg.eigh(scatter @ scatter.T)
    count = min(NUISANCES, len(scatter) // 4)
    variances, axes = variances[-count:].clamp(min=1e-9), F.normalize(vectors[:, -count:].T @ scatter)
    removed = 1 - (1 + variances / variances[0]).rsqrt()
    return [F.normalize(each - (each @ axes.T * removed) @ axes) for each in centres]


def _middle_layers(backbone: Backbone, used: Sequence[int]) -> tuple[int, ...]:
    """Those a half and three quarters of the way up. A model file may lack the layers beyond those that it used."""
    last = len(backbone.widths) - 1
    if isinstance(backbone, TimmBackbone):
        if not hasattr(backbone.net, "forward_intermediates"):
            return ()
        last = len(backbone.net.feature_info) - 1
    return tuple(sorted({min(layer, max(used, default=last)) for layer in (last // 2, 3 * last // 4)}))
