"""Optimisers, schedules and parameter groups."""

from reidkit.optim.optimizers import SGD, Adam, AdamW, Optimizer
from reidkit.optim.scheduled import ScheduledOptimizer
from reidkit.optim.schedules import CosineSchedule, Schedule, StepSchedule

__all__ = ["SGD", "Adam", "AdamW", "CosineSchedule", "Optimizer", "Schedule", "ScheduledOptimizer", "StepSchedule"]
