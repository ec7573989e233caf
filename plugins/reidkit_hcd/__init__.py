"""HCD: online pseudo-labels by hierarchical cluster dynamics (Zheng et al., ICCV 2021)."""

import reidkit
from reidkit.registry import Registry
from reidkit_hcd.dynamics import Dynamics
from reidkit_hcd.labeler import HCD

__all__ = ["HCD", "Dynamics"]


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("labeler", "hcd", HCD)
