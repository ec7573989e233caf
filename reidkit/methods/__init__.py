"""The parts that methods are made of, and the bases that they extend."""

from reidkit.methods.classifier import Classifier
from reidkit.methods.contract import Handover, Needs

__all__ = ["Classifier", "Handover", "Needs"]
