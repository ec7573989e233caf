"""Backbones, and the encoder that puts a head and a BNNeck on one."""

from reidkit.models.backbone import Backbone
from reidkit.models.batch_norm import GroupedBatchNorm, neck, statistics_kept
from reidkit.models.discriminant import DiscriminantHead
from reidkit.models.encoder import Architecture, Encoder, Features
from reidkit.models.heads import Head, ModalityCentring, PoolingHead
from reidkit.models.resnet import resnet18, resnet34, resnet50, resnet101
from reidkit.models.weights import starting_encoder

__all__ = [
    "Architecture",
    "Backbone",
    "DiscriminantHead",
    "Encoder",
    "Features",
    "GroupedBatchNorm",
    "Head",
    "ModalityCentring",
    "PoolingHead",
    "neck",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "starting_encoder",
    "statistics_kept",
]
