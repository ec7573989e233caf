"""From a recipe's name to its experiment."""

import functools
from dataclasses import replace
from pathlib import Path

from reidkit.config.experiment import Experiment, Scoring, configure, configure_scoring
from reidkit.config.layers import Overrides, read_layers, read_overrides
from reidkit.config.schema import last_name, only
from reidkit.data import MODALITIES
from reidkit.errors import UsageError, suggest
from reidkit.registry import Registry

CHANGEABLE = ("data", "evaluation", "device", "precision")


def load_experiment(config: str | Path, overrides: Overrides, registry: Registry) -> Experiment:
    """The data is read only if the recipe depends on its size, and only after every setting has been checked."""
    changes, smallest = read_overrides(overrides), read_layers(config)
    experiment = configure([*smallest, changes], registry)
    read_data = functools.cache(experiment.read_data)
    layers = read_layers(config, lambda: max(len(read_data().training(modality)) for modality in MODALITIES))
    if layers != smallest:
        experiment = configure([*layers, changes], registry)
    return replace(experiment, read_data=read_data)


def load_scoring(stored_config: Path, overrides: Overrides, registry: Registry) -> Scoring:
    """A run's data and protocol, on whatever device is here now."""
    stored, changes = read_layers(stored_config), read_overrides(overrides)
    for key in changes.value:
        if key not in CHANGEABLE:
            raise UsageError(f"'{key}' cannot be set for a finished run. {suggest(key, CHANGEABLE)}")
    # Another data set brings its own protocol.
    same_set = last_name([*stored, changes], "data") == last_name(stored, "data")
    kept = ("format", "data", "evaluation") if same_set else ("format",)
    return configure_scoring([*only(stored, kept), changes], registry)
