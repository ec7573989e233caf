"""The core's own components. They arrive through an entry point, like any plugin's."""

from typing import Any

import reidkit
from reidkit import assigners, augmentation, crossmodal, labeling, losses, optim, samplers
from reidkit.data.datasets.llcm import LLCM
from reidkit.data.datasets.regdb import RegDB
from reidkit.data.datasets.sysu import SysuMM01
from reidkit.data.datasets.visible import MSMT17, DukeMTMC, Market1501
from reidkit.data.folder import Folder
from reidkit.data.toy import Toy
from reidkit.evaluation.protocols import FolderEvaluator, LlcmEvaluator, MarketEvaluator, RegdbEvaluator, SysuEvaluator
from reidkit.models.converters.backbones import FastReIDResNet, TorchreidFC512
from reidkit.models.resnet import RESNETS
from reidkit.models.timm_backbone import TimmBackbone
from reidkit.registry import Registry

COMPONENTS: dict[str, dict[str, Any]] = {
    "dataset": {
        "sysu": SysuMM01,
        "regdb": RegDB,
        "llcm": LLCM,
        "market": Market1501,
        "msmt17": MSMT17,
        "duke": DukeMTMC,
        "toy": Toy,
        "folder": Folder,
    },
    "evaluator": {
        "sysu": SysuEvaluator,
        "regdb": RegdbEvaluator,
        "llcm": LlcmEvaluator,
        "market": MarketEvaluator,
        "folder": FolderEvaluator,
    },
    "backbone": {
        **RESNETS,
        "fastreid_resnet": FastReIDResNet,
        "torchreid_fc512": TorchreidFC512,
        "timm": TimmBackbone,
    },
    "labeler": {"dbscan": labeling.Dbscan, "file": labeling.FileLabeler, "truth": labeling.TrueLabeler},
    "assigner": {"none": assigners.NoAssigner, "truth": assigners.TrueAssigner, "file": assigners.FileAssigner},
    "method": {"none": crossmodal.NoMethod},
    "loss": {"cross_entropy": losses.CrossEntropy, "triplet": losses.Triplet},
    "optimizer": {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": optim.SGD},
    "schedule": {"step": optim.StepSchedule, "cosine": optim.CosineSchedule},
    "sampler": {"cross_camera": samplers.CrossCameraSampler, "paired": samplers.PairedSampler},
    "augmentation": {
        "erase": augmentation.Erase,
        "flip": augmentation.Flip,
        "grayscale": augmentation.Grayscale,
        "jitter": augmentation.Jitter,
        "normalize": augmentation.Normalize,
        "pad_crop": augmentation.PadCrop,
    },
}


@reidkit.hookimpl
def reidkit_register(registry: Registry) -> None:
    for kind, factories in COMPONENTS.items():
        for name, factory in factories.items():
            registry.add(kind, name, factory)
