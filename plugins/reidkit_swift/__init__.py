"""SWIFT: stripes, whitening, iterated linking, then fine-tuning. It is reidkit's own recipe: see projects/swift."""

import reidkit
from reidkit.registry import Registry
from reidkit_swift.augmentation import RandomSensor
from reidkit_swift.linking import AdaptiveDbscan
from reidkit_swift.method import SWIFT

__all__ = ["SWIFT", "AdaptiveDbscan", "RandomSensor"]


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    registry.add("method", "swift", SWIFT)
    registry.add("labeler", "swift", AdaptiveDbscan)
    registry.add("augmentation", "random_sensor", RandomSensor)
