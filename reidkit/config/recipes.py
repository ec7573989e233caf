"""From a recipe's name to its experiment."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reidkit.config.experiment import Experiment, Scoring, configure, configure_scoring
from reidkit.config.layers import Layer, Overrides, keys_set_by_user, read_layers, read_overrides
from reidkit.config.schema import last_name, only
from reidkit.data import MODALITIES, Dataset
from reidkit.errors import UsageError, suggest
from reidkit.registry import Registry

logger = logging.getLogger(__name__)

BATCH_KEYS = ("sampler.batch_size", "sampler.classes")
CHANGEABLE = ("data", "evaluation", "device", "precision")


def load_experiment(config: str | Path, overrides: Overrides, registry: Registry) -> Experiment:
    """The data is read only if the recipe depends on its size, and only after every setting has been checked."""
    changes = read_overrides(overrides)

    @functools.cache
    def read_data() -> Dataset:
        return configure([*read_layers(config), changes], registry).read_data()

    layers = read_layers(config, lambda: max(len(read_data().training(modality)) for modality in MODALITIES))
    experiment = configure([*layers, changes], registry)
    _point_out_batches([*layers, changes])
    if suited := dict.fromkeys(f"{'.'.join(key.split('.')[-2:])}={value}" for key, value in experiment.suited.items()):
        logger.info("The recipe's settings for a ResNet give way to this backbone's: %s.", ", ".join(suited))
    return replace(experiment, read_data=read_data) if read_data.cache_info().currsize else experiment


def load_scoring(stored_config: Path | None, overrides: Overrides, registry: Registry) -> Scoring:
    """A run's data and protocol, on whatever device is here now."""
    stored, changes = read_layers(stored_config) if stored_config else [], read_overrides(overrides)
    for key in changes.value:
        if key not in CHANGEABLE:
            raise UsageError(f"'{key}' cannot be set for a finished run. {suggest(key, CHANGEABLE)}")
    # Another data set brings its own protocol.
    same_set = last_name([*stored, changes], "data") == last_name(stored, "data")
    kept = ("format", "data", "evaluation") if same_set else ("format",)
    return configure_scoring([*only(stored, kept), changes], registry)


def _point_out_batches(layers: Sequence[Layer]) -> None:
    keys = keys_set_by_user(layers)
    for stage, steps in (("labeler", "labeler.steps"), ("method", "train.steps")):
        changed = [key for key in keys if key.startswith(f"{stage}.") and key.endswith(BATCH_KEYS)]
        if changed and f"{stage}.optimizer.lr" not in keys:
            logger.info(
                "%s is set, and %s.optimizer.lr is not. Usually the rate scales with the batch, and %s against it.",
                min(changed),
                stage,
                steps,
            )
