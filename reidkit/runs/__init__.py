"""Whole runs, from a config to a run folder. Only this package holds both a method and the true identities."""

from reidkit.runs.evaluating import evaluate_run
from reidkit.runs.pipeline import train
from reidkit.runs.reproducing import reproduce

__all__ = ["evaluate_run", "reproduce", "train"]
