"""MMT: mutual mean-teaching (Ge et al., ICLR 2020), in its DBSCAN version."""

import reidkit
from reidkit.registry import Registry
from reidkit_mmt.losses import soft_cross_entropy, soft_triplet
from reidkit_mmt.procedure import MMT
from reidkit_mmt.radius import radius_from_share

__all__ = ["MMT", "radius_from_share", "soft_cross_entropy", "soft_triplet"]


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("labeler", "mmt", MMT)
