"""A recipe as it was meant when a stored run began."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from reidkit.config.experiment import Experiment, configure
from reidkit.config.layers import flatten, keys_set_by_user, read_overrides
from reidkit.errors import UsageError
from reidkit.registry import Registry
from reidkit.utils import formats


class Begun(NamedTuple):
    config: Mapping[str, Any]
    """The run's own, brought up to the current format."""
    carry_over: bool
    """False for a run of 0.1.0, where a switch among plain labelers dropped the recipe's self-training keys."""
    method_began: bool = True
    """If not, its settings may still change."""


def as_begun(experiment: Experiment, begun: Begun | None, registry: Registry) -> Experiment:
    """Where a later release reads the same recipe otherwise, the run keeps its own values."""
    if begun is None:
        return experiment
    config, carry_over, method_began = begun  # It is a plain list once it has been broadcast.
    stored, now, asked = flatten(config), flatten(experiment.config), keys_set_by_user(experiment.layers)
    # The keys under method.losses come and go, so comparing those that both configs have would miss a change.
    changed = [key for key in stored.keys() ^ now.keys() if key.startswith("method.losses.")]
    if changed and method_began:
        raise UsageError(f"The run cannot resume under other settings: {min(changed)} was added or removed.")
    steps = [step for step in formats.CONFIG.steps if isinstance(step, formats.AddedKeys)]
    earlier = {key: value for step in steps for key, value in step.earlier.items() if key not in asked}
    if not carry_over:
        then = flatten(configure(experiment.layers, registry, carry_over=False).config)
        earlier = {key: value for key, value in then.items() if key.startswith("labeler.")} | earlier
    kept = {key: earlier[key] for key in earlier.keys() & stored.keys() & now.keys() if earlier[key] == stored[key]}
    if not (kept := {key: value for key, value in kept.items() if value != now[key]}):
        return experiment
    return replace(configure([*experiment.layers, read_overrides(kept)], registry), read_data=experiment.read_data)
