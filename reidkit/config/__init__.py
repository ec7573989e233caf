"""From YAML files and overrides to checked settings and built components. Nothing else reads config."""

from reidkit.config.experiment import Experiment, Scoring, configure, configure_scoring
from reidkit.config.layers import Layer, read_layers, read_overrides

__all__ = ["Experiment", "Layer", "Scoring", "configure", "configure_scoring", "read_layers", "read_overrides"]
