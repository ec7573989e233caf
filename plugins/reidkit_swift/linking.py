"""Pseudo-labels that span cameras and modalities: cluster each modality, then link where there is evidence."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.clustering import Backend, Links, mutual_links
from reidkit.clustering.linking import CLEAR_MARGIN, beyond_chance
from reidkit.data import MODALITIES
from reidkit.labeling import Dbscan, FixedLabels, Labeler, Partition, Samples, call_labeler
from reidkit.labels import centroids, cluster_count, group_means
from reidkit.options import Count, Radius
from reidkit.utils.arrays import dot_products, row_blocks
from reidkit_swift.site import Site

LEAST_MARGIN, LEAST_MARGIN_ALONE = 0.5, 2.0
"""For a link between domains that have people in common, and between those that may have none."""
MOST_MARGIN = 2.0


Gap = tuple[int, int] | None
"""Two cameras of one modality, or None for the two modalities."""


class Labeling(NamedTuple):
    labels: Tensor
    """(N,): one numbering for all the images, with -1 for an outlier."""
    evidence: float
    """The sum of what the margins across the widest gap have above chance."""
    shared: frozenset[Gap]
    """The gaps across which there are more clear matches than chance gives."""


@dataclass(frozen=True, kw_only=True)
class AdaptiveDbscan(Dbscan):
    """DBSCAN on the Jaccard distance, for which SWIFT tries neighbourhoods from 2/3 to 6 times `k1` and `k2`."""

    k1: Count = 12
    k2: Count = 3
    eps: Radius = 0.5
    min_samples: Count = 3
    neighbours: Backend = "auto"

    def scaled(self, factor: float) -> "AdaptiveDbscan":
        return replace(self, k1=max(1, round(factor * self.k1)), k2=max(1, round(factor * self.k2)))


def centre_cameras(features: Tensor, site: Site) -> Tensor:
    """Take each camera's mean, which is its background and its light, out of its images' unit rows."""
    cameras = site.cameras.to(features.device)
    return F.normalize(features - group_means(features, cameras, cluster_count(cameras))[cameras], dim=1)


def label(
    features: Tensor, frames: Tensor, site: Site, labeler: Labeler, shared: frozenset[Gap] = frozenset()
) -> Labeling:
    """Label unit rows. `frames` numbers the groups of near-identical ones, each of which the labeler sees once.

    `shared` holds the gaps that an earlier round has shown to have people on both sides.
    """
    partition, evidence = Partition(_cluster(features, frames, site, labeler), site.constraints), {}
    gaps: list[Gap] = [
        gap for each in (~site.infrared, site.infrared) for gap in combinations(site.cameras[each].unique().tolist(), 2)
    ]
    for gap in [*gaps, None]:
        sides = [site.cameras == each for each in gap] if gap else [~site.infrared, site.infrared]
        evidence[gap], clear = _link(partition, features, sides, gap in shared)
        shared |= {gap} if clear else set()
    return Labeling(partition.labels(), evidence[None] if site.infrared.any() else sum(evidence.values()), shared)


def silhouette(features: Tensor, labels: Tensor, site: Site) -> float:
    """Return the mean lead of an image's own centroid over the next one in its modality. An outlier has none."""
    total = 0.0
    for members in (~site.infrared, site.infrared):
        rows = (members & (labels >= 0)).nonzero()[:, 0]
        classes = labels[rows].unique(return_inverse=True)[1].to(features.device)
        if len(rows) and cluster_count(classes) >= 2:
            centres = centroids(own := features[rows], classes)
            for block in row_blocks(len(own), len(centres), own.device):
                cosines, mine = dot_products(own[block], centres), classes[block, None]
                total += float(cosines.gather(1, mine).sum() - cosines.scatter(1, mine, -1).amax(dim=1).sum())
    return total / len(features)


def _cluster(features: Tensor, frames: Tensor, site: Site, labeler: Labeler) -> Tensor:
    clusters = torch.full_like(site.cameras, -1)
    for modality, members in zip(MODALITIES, (~site.infrared, site.infrared), strict=True):
        if members.any():
            rows = members.nonzero()[:, 0]
            groups = (rows if isinstance(labeler, FixedLabels) else frames[rows]).unique(return_inverse=True)[1]
            samples = Samples(site.cameras[_firsts(groups, rows)], modality)
            found = call_labeler(labeler, centroids(features[rows], groups.to(features.device)), samples).cpu()[groups]
            clusters[rows] = torch.where(found >= 0, cluster_count(clusters) + found, -1)
    return clusters


def _link(partition: Partition, features: Tensor, sides: list[Tensor], shared: bool) -> tuple[float, bool]:
    """Join the classes that match between two sets of images, and return the evidence and whether it is clear."""
    labels, centres, firsts = partition.labels(), [], []
    for side in sides:
        rows = (side & (labels >= 0)).nonzero()[:, 0]
        if len(rows) == 0:
            return 0.0, False
        classes = labels[rows].unique(return_inverse=True)[1]
        centres.append(centroids(features[rows], classes.to(features.device)))
        firsts.append(_firsts(classes, rows))
    links = Links(*(each.cpu() for each in mutual_links(*centres)))
    shared = shared or beyond_chance(int((links.margins > CLEAR_MARGIN).sum()), min(map(len, centres)))
    one, other = firsts[0][links.first], firsts[1][links.second]
    # A class that has images on both sides has found its match already.
    free = ~torch.isin(labels[one], labels[sides[1]]) & ~torch.isin(labels[other], labels[sides[0]])
    accepted = free & (links.margins > (LEAST_MARGIN if shared else LEAST_MARGIN_ALONE))
    for pair in zip(one[accepted].tolist(), other[accepted].tolist(), strict=True):
        partition.join(*pair)
    return float((links.margins - 1).clamp(0, MOST_MARGIN).sum()), shared


def _firsts(groups: Tensor, rows: Tensor) -> Tensor:
    return rows.new_zeros(cluster_count(groups)).scatter_reduce(0, groups, rows, "amin", include_self=False)
