"""Judging fine-tuning on classes that it never saw."""

import copy

import torch
from torch import Tensor

from reidkit.labels import cluster_count
from reidkit.models import DiscriminantHead
from reidkit_swift.alignment import set_alignment
from reidkit_swift.discriminant import MOST_COMPARED, Sample, fit_pooling, fit_projection
from reidkit_swift.site import Site

HELD_OUT_EVERY = 5


def hold_out(site: Site, labels: Tensor) -> Tensor:
    """Return which images are held out: those of every fifth class, counting first the classes that span domains."""
    classes = torch.stack([labels, site.domains])[:, labels >= 0].unique(dim=1)[0]
    order = classes.bincount().argsort(descending=True, stable=True)
    return torch.isin(labels, order[HELD_OUT_EVERY // 2 :: HELD_OUT_EVERY])


def held_out_separation(head: DiscriminantHead, site: Site, labels: Tensor, held_out: Tensor) -> float:
    """Return d' of the held-out classes under a head that is fitted to the others, or 0 if they are too few to tell."""
    others, own = labels.masked_fill(held_out, -1), labels.masked_fill(~held_out, -1)
    if min(cluster_count(others), len(own.unique()) - 1) < 2:
        return 0.0
    set_alignment(head := copy.deepcopy(head), site, head.locator)
    fit_pooling(head, sample := Sample.draw(head, site, others))
    fit_projection(head, sample)
    sample = Sample.draw(head, site, own, MOST_COMPARED)
    features = torch.nn.functional.normalize(head.describe(sample.aligned) @ head.projection, dim=1)
    # What tells people apart within one modality says nothing of matching across the two.
    return sample.separation(features @ features.T, strictly_across=bool(site.infrared.any()))
