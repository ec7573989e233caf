"""Labelers: who is who inside one modality."""

from reidkit.labeling.clusterers import (
    Dbscan,
    DbscanOptions,
    FixedLabels,
    JaccardOptions,
    Labeler,
    Samples,
    call_labeler,
)
from reidkit.labeling.constraints import ConstraintOptions
from reidkit.labeling.fixed import FileLabeler, LabelReader, TrueLabeler
from reidkit.labeling.partition import Constraints, Partition

__all__ = [
    "ConstraintOptions",
    "Constraints",
    "Dbscan",
    "DbscanOptions",
    "FileLabeler",
    "FixedLabels",
    "JaccardOptions",
    "LabelReader",
    "Labeler",
    "Partition",
    "Samples",
    "TrueLabeler",
    "call_labeler",
]
