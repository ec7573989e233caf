"""OTLA: optimal-transport label assignment (Wang et al., ECCV 2022)."""

import reidkit
from reidkit.registry import Registry
from reidkit_otla.alignment import prediction_alignment
from reidkit_otla.method import OTLA
from reidkit_otla.modality import ModalityClassifier, reversal_coefficient, reverse_gradient
from reidkit_otla.transport import OptimalTransport, sinkhorn

__all__ = [
    "OTLA",
    "ModalityClassifier",
    "OptimalTransport",
    "prediction_alignment",
    "reversal_coefficient",
    "reverse_gradient",
    "sinkhorn",
]


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("method", "otla", OTLA)
    registry.add("assigner", "ot", OptimalTransport)
