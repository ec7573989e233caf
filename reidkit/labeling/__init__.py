"""Labelers: who is who inside one spectrum."""

from reidkit.labeling.given import FileLabeler, GivenLabeler, TrueLabeler
from reidkit.labeling.hybrid import HybridContrast, HybridTraining
from reidkit.labeling.plain import Dbscan, DbscanOptions, FixedLabels, JaccardOptions, Labeler, Samples, call_labeler
from reidkit.labeling.self_training import (
    ClusterContrast,
    DualTraining,
    Encoded,
    MemoryOptions,
    SelfTraining,
    dual_view,
)

__all__ = [
    "ClusterContrast",
    "Dbscan",
    "DbscanOptions",
    "DualTraining",
    "Encoded",
    "FileLabeler",
    "FixedLabels",
    "GivenLabeler",
    "HybridContrast",
    "HybridTraining",
    "JaccardOptions",
    "Labeler",
    "MemoryOptions",
    "Samples",
    "SelfTraining",
    "TrueLabeler",
    "call_labeler",
    "dual_view",
]
