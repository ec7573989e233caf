"""SpCL: self-paced contrastive learning with a hybrid memory (Ge et al., NeurIPS 2020)."""

import reidkit
from reidkit.registry import Registry
from reidkit_spcl.labeler import SpCL
from reidkit_spcl.self_paced import Reliability, reliability

__all__ = ["Reliability", "SpCL", "reliability"]


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("labeler", "spcl", SpCL)
