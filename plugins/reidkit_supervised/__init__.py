"""The supervised baseline: AGW's network with channel-augmented joint learning (Ye et al., ICCV 2021)."""

import reidkit
from reidkit.registry import Registry
from reidkit_supervised.method import Supervised
from reidkit_supervised.triplet import WeightedTriplet

__all__ = ["Supervised", "WeightedTriplet"]


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("method", "supervised", Supervised)
    registry.add("loss", "weighted_triplet", WeightedTriplet)
