"""The core's own components. They arrive through an entry point, like any plugin's."""

from typing import Any

import reidkit
from reidkit import augmentation, crossmodal, labeling, losses, models, samplers
from reidkit.data.regdb import RegDB
from reidkit.data.sysu import SysuMM01
from reidkit.data.toy import Toy
from reidkit.evaluation.protocols import RegdbEvaluator, SysuEvaluator
from reidkit.registry import Registry

COMPONENTS: dict[str, dict[str, Any]] = {
    "dataset": {"sysu": SysuMM01, "regdb": RegDB, "toy": Toy},
    "evaluator": {"sysu": SysuEvaluator, "regdb": RegdbEvaluator},
    "backbone": {
        "resnet18": models.resnet18,
        "resnet34": models.resnet34,
        "resnet50": models.resnet50,
        "resnet101": models.resnet101,
    },
    "labeler": {"dbscan": labeling.Dbscan, "file": labeling.FileLabeler, "truth": labeling.TrueLabeler},
    "assigner": {"none": crossmodal.NoAssigner, "truth": crossmodal.TrueAssigner},
    "loss": {"cross_entropy": losses.CrossEntropy, "triplet": losses.Triplet},
    "sampler": {"cross_camera": samplers.CrossCameraSampler},
    "augmentation": {
        "erase": augmentation.Erase,
        "flip": augmentation.Flip,
        "grayscale": augmentation.Grayscale,
        "normalize": augmentation.Normalize,
        "pad_crop": augmentation.PadCrop,
    },
}


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    for kind, factories in COMPONENTS.items():
        for name, factory in factories.items():
            registry.add(kind, name, factory)
