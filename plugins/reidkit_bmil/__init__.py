"""BMIL: modality-balanced global clustering (Wang et al., AAAI 2026)."""

import reidkit
from reidkit.registry import Registry
from reidkit_bmil.distance import balanced_graph
from reidkit_bmil.memory import PrototypeMemory
from reidkit_bmil.training import BMIL

__all__ = ["BMIL", "PrototypeMemory", "balanced_graph"]


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("method", "bmil", BMIL)
