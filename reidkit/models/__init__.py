"""Backbones, and the encoder that puts pooling and a neck on one."""

from reidkit.models.batch_norm import GroupedBatchNorm, neck, statistics_kept
from reidkit.models.encoder import Architecture, Backbone, Encoder, Features
from reidkit.models.resnet import resnet18, resnet34, resnet50, resnet101
from reidkit.models.weights import starting_encoder

__all__ = [
    "Architecture",
    "Backbone",
    "Encoder",
    "Features",
    "GroupedBatchNorm",
    "neck",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "starting_encoder",
    "statistics_kept",
]
