"""The one training loop, and what a method or a labeler with its own training is made of."""

from reidkit.optim.optimizers import Adam
from reidkit.training.method import Batch, Draw, Method, Output, Part, Plan, Substep
from reidkit.training.procedure import Procedure, TrainedLabeler
from reidkit.training.stage import Source, Stage
from reidkit.training.terms import Labelled, LossTerms, Term, Terms

__all__ = [
    "Adam",
    "Batch",
    "Draw",
    "Labelled",
    "LossTerms",
    "Method",
    "Output",
    "Part",
    "Plan",
    "Procedure",
    "Source",
    "Stage",
    "Substep",
    "Term",
    "Terms",
    "TrainedLabeler",
]
