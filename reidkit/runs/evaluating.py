"""Scoring a finished run again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reidkit.config import configure_scoring, read_layers, read_overrides
from reidkit.config.schema import last_name, only
from reidkit.errors import UsageError, suggest
from reidkit.files import FORMAT
from reidkit.inference import Model
from reidkit.labeling.table import read_labels
from reidkit.registry import Registry
from reidkit.runs.folder import RunFolder
from reidkit.runs.scorer import Scorer

CHANGEABLE = ("data", "evaluation", "device", "precision")


def evaluate_run(run: str | Path, overrides: Sequence[str] = (), *, registry: Registry | None = None) -> dict[str, Any]:
    """Do what `reidkit evaluate` does. The run folder is only read."""
    folder, registry, changes = RunFolder(Path(run)), registry or Registry.discover(), read_overrides(overrides)
    if not folder.config.is_file():
        raise UsageError(f"{run} is not a run folder: it has no {folder.config.name}.")
    for key in changes.value:
        if key not in CHANGEABLE:
            raise UsageError(f"'{key}' cannot be set for evaluation. {suggest(key, CHANGEABLE)}")
    stored = read_layers(folder.config)
    # The training device may not exist here, and another data set brings its own protocol.
    same_set = last_name([*stored, changes], "data") == last_name(stored, "data")
    kept = ("format", "data", "evaluation") if same_set else ("format",)
    scoring = configure_scoring([*only(stored, kept), changes], registry)

    model = Model.open(folder.path, scoring.runtime, registry)
    dataset = scoring.read_data()
    if same_set and (seen := read_labels(folder.labels).keys() & {record.path for record in dataset.test}):
        raise UsageError(
            f"The model trained on {len(seen)} of these test images, such as {min(seen)}, so its score would be "
            "false. A model can be scored only on its own trial."
        )
    named = changes.value.get("data")
    size = scoring.config.data.size if isinstance(named, dict) and "size" in named else None
    preprocessing = replace(model.preprocessing, size=(size[0], size[1])) if size else model.preprocessing
    return {
        "format": FORMAT,
        "results": Scorer(scoring, dataset, preprocessing).score(model.encoder, model.mirror),
        "data": {"name": scoring.config.data.name, **dataset.details, "fingerprint": dataset.fingerprint()},
        "size": list(preprocessing.size),
        "run": str(folder.path),
    }
