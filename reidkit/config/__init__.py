"""From YAML files and overrides to checked settings and built components. Nothing else reads config."""

from reidkit.config.experiment import Experiment, Scoring, configure, configure_scoring
from reidkit.config.layers import Layer, Overrides, read_layers, read_overrides
from reidkit.config.recipes import load_experiment, load_scoring

__all__ = [
    "Experiment",
    "Layer",
    "Overrides",
    "Scoring",
    "configure",
    "configure_scoring",
    "load_experiment",
    "load_scoring",
    "read_layers",
    "read_overrides",
]
