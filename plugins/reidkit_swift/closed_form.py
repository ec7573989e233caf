"""The closed form: labels and a head from a backbone's cells, with every setting chosen from the images."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from reidkit.clustering import near_duplicates
from reidkit.labeling import Labeler
from reidkit.labels import cluster_count
from reidkit.models import DiscriminantHead
from reidkit.options import Fraction, Natural, Weight
from reidkit.utils.arrays import evenly
from reidkit_swift.alignment import MovedCopies, fit_locator, set_alignment
from reidkit_swift.discriminant import (
    MOST_COMPARED,
    Sample,
    column_share,
    fit_pooling,
    fit_projection,
    layer_cosines,
    principal_axes,
    set_stripes,
)
from reidkit_swift.linking import AdaptiveDbscan, Labeling, centre_cameras, label, silhouette
from reidkit_swift.site import Site

LINKING_WIDTH = 192
NEIGHBOURHOODS = (2 / 3, 1, 5 / 3, 8 / 3, 4, 6)
CLEARLY, FEWEST_KEPT = 1.05, 0.5
"""A wider neighbourhood must raise the silhouette by this factor, and beyond k1 keep this share of the classes."""
LAYER_WEIGHTS = (1.0, 0.5)

Weights = tuple[float, ...]


@dataclass(frozen=True)
class Search:
    """What the closed form chooses among. The keys serve ablations."""

    alignments: Annotated[tuple[Weight, ...], Field(min_length=1)] = (0.7, 0.0, 0.35, 1.05)
    """The shares of the locator's move. The first serves until there are labels."""
    rounds: Natural = 2
    """How often the pooling is fitted and the images are labelled again."""
    cameras: bool = True
    """Whether cameras are centred and linked."""
    duplicate_cosine: Fraction = 0.9
    """Frames of one camera that are more alike than this count once in clustering."""
    learned_pooling: bool = True
    """Whether masks and channels are fitted, or stay stripes and principal components."""


class Choices(NamedTuple):
    """What the fit chose, for the log."""

    k1: float
    by_camera: float
    alignment: float
    column_share: float
    link_evidence: float
    distinct_frames: float


def fit(
    head: DiscriminantHead, site: Site, copies: MovedCopies, labeler: Labeler, search: Search = Search()
) -> tuple[Tensor, Choices]:
    """Fit the head in place, and return the pseudo-labels of the site's images.

    Links are made on the pooled cells, before the projection. That has so many parameters that it would confirm any
    link that it was fitted to.
    """
    site = site if search.cameras else site._replace(cameras=site.infrared.long())
    locator, strength = fit_locator(head, site, copies), search.alignments[0]
    set_alignment(head, site, strength * locator)
    set_stripes(head, torch.cat([head.align(*block) for block in site.blocks(_some(site), locator.device)]))
    features = _linking_features(head, site)
    frames = _frames(features, site, labeler, search.duplicate_cosine)
    by_camera = len(site.cameras.unique()) > len(site.infrared.unique())
    labeler, found = _choose_neighbourhood(
        centre_cameras(features, site) if by_camera else features, frames, site, labeler
    )
    # Centring wipes out the people of a camera that sees only a few.
    if by_camera and (plain := label(features, frames, site, labeler)).evidence > 1.5 * found.evidence + 2:
        by_camera, found = False, plain

    def pool(labels: Tensor) -> Sample:
        sample = Sample.draw(head, site, labels)
        if search.learned_pooling:
            fit_pooling(head, sample)
        return sample

    labels, _, shared = found
    if cluster_count(labels) >= 2:
        strength, weights = _choose_alignment(copy.deepcopy(head), site, labels, locator, search.alignments)
        set_alignment(head, site, strength * locator)
        for layer, weight in zip(head.poolings, weights, strict=True):
            layer.weight.fill_(weight)
        for _ in range(search.rounds):
            pool(labels)
            features = _linking_features(head, site)
            features = centre_cameras(features, site) if by_camera else features
            newer, _, shared = label(features, frames, site, labeler, shared)
            labels = newer if cluster_count(newer) >= 2 else labels
        fit_projection(head, pool(labels))
    k1 = getattr(labeler, "k1", 0)
    return labels, Choices(k1, by_camera, strength, column_share(head), found.evidence, cluster_count(frames))


def _some(site: Site) -> Tensor:
    return evenly(len(site.cells), 1024)


def _linking_features(head: DiscriminantHead, site: Site) -> Tensor:
    def describe(rows: Tensor, basis: Tensor | None = None) -> Tensor:
        blocks = (head.describe(head.align(*block)) for block in site.blocks(rows, head.means.device))
        return torch.cat([each if basis is None else F.normalize(each @ basis, dim=1) for each in blocks])

    return describe(torch.arange(len(site.cells)), principal_axes(describe(_some(site)), LINKING_WIDTH))


def _frames(features: Tensor, site: Site, labeler: Labeler, cosine: float) -> Tensor:
    """Groups of near-identical frames. The same picture from two cameras is still two frames."""
    frames = torch.zeros_like(site.cameras)
    for camera in site.cameras.unique().tolist():
        rows = site.cameras == camera
        found = near_duplicates(features[rows], cosine, neighbours=getattr(labeler, "neighbours", "exact"))
        frames[rows] = cluster_count(frames) + found.cpu()
    return frames - 1


def _choose_neighbourhood(features: Tensor, frames: Tensor, site: Site, labeler: Labeler) -> tuple[Labeler, Labeling]:
    """Widen the neighbourhood for as long as that makes the clusters clearly more distinct, and does not melt them."""
    if not isinstance(labeler, AdaptiveDbscan):
        return labeler, label(features, frames, site, labeler)
    tried: list[tuple[AdaptiveDbscan, Labeling, float]] = []
    for wider in map(labeler.scaled, NEIGHBOURHOODS):
        found = label(features, frames, site, wider)
        score = silhouette(features, found.labels, site)
        if tried and tried[-1][2] > 0:
            _, narrower, least = tried[-1]
            if score < CLEARLY * least or (wider.k1 > labeler.k1 and _melted(narrower, found)):
                break
        tried.append((wider, found, score))
    return max(tried, key=lambda each: each[2])[:2]


def _melted(narrower: Labeling, wider: Labeling) -> bool:
    """Whether most classes are gone, with none of the clearer links that joining a person's pieces would give."""
    clearer = wider.evidence > narrower.evidence or wider.shared > narrower.shared
    return not clearer and cluster_count(wider.labels) < FEWEST_KEPT * cluster_count(narrower.labels)


def _choose_alignment(
    head: DiscriminantHead, site: Site, labels: Tensor, locator: Tensor, strengths: Sequence[float]
) -> tuple[float, Weights]:
    """The strength of the alignment and the layers' weights that best separate classes which the fit has not seen."""
    candidates = [each for each in product(LAYER_WEIGHTS, repeat=len(head.poolings)) if max(each) == 1]
    scores: defaultdict[tuple[float, Weights], float] = defaultdict(float)
    for strength in strengths:
        set_alignment(head, site, strength * locator)
        sample = Sample.draw(head, site, labels, MOST_COMPARED)
        for fitted, held_out in permutations([sample.part(sample.labels % 2 == fold) for fold in (0, 1)]):
            fit_pooling(head, fitted)
            cosines = layer_cosines(head, held_out)
            for weights in candidates:
                scores[strength, weights] += held_out.separation(cosines @ cosines.new_tensor(weights).square())
    return max(scores, key=scores.__getitem__)
