"""Labelers: who is who inside one spectrum."""

from reidkit.labeling.given import FileLabeler, GivenLabeler, TrueLabeler
from reidkit.labeling.plain import Dbscan, Labeler, Samples, call_labeler
from reidkit.labeling.self_training import MemoryOptions, SelfTraining

__all__ = [
    "Dbscan",
    "FileLabeler",
    "GivenLabeler",
    "Labeler",
    "MemoryOptions",
    "Samples",
    "SelfTraining",
    "TrueLabeler",
    "call_labeler",
]
