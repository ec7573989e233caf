"""Whole runs, from a config to a run folder. Only this package holds both a method and the true identities."""

from reidkit.runs.evaluating import evaluate_run
from reidkit.runs.pipeline import train
from reidkit.runs.previewing import preview_labels
from reidkit.runs.reproducing import reproduce

__all__ = ["evaluate_run", "preview_labels", "reproduce", "train"]
