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
from reidkit.labeling.fixed import FileLabeler, LabelReader, TrueLabeler

__all__ = [
    "Dbscan",
    "DbscanOptions",
    "FileLabeler",
    "FixedLabels",
    "JaccardOptions",
    "LabelReader",
    "Labeler",
    "Samples",
    "TrueLabeler",
    "call_labeler",
]
