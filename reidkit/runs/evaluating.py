"""Scoring a finished run again, or a model file."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from reidkit.config import Overrides, load_scoring, read_layers, read_overrides
from reidkit.config.schema import last_name
from reidkit.data import Dataset
from reidkit.errors import UsageError
from reidkit.inference import Model
from reidkit.labeling.label_files import read_labels
from reidkit.registry import Registry
from reidkit.runs.folder import RunFolder
from reidkit.runs.inputs import digests, holds_training_images, names_of, refuse_seen, training_people
from reidkit.runs.scorer import Scorer, versions
from reidkit.utils import formats

logger = logging.getLogger(__name__)


def evaluate_run(run: str | Path, overrides: Overrides = (), *, registry: Registry | None = None) -> dict[str, Any]:
    """Do what `reidkit evaluate` does, for a run folder or a model file. Either is only read."""
    path, registry = Path(run), registry or Registry.discover()
    if folder := _run_of(path):
        scoring = load_scoring(folder.config, overrides, registry)
    else:
        if last_name([read_overrides(overrides)], "data") is None:
            raise UsageError(f"{path} does not say what to score it on. Add data.name=NAME and data.root=FOLDER.")
        scoring = load_scoring(None, overrides, registry)
    model = Model.open(path, scoring.runtime, registry)
    dataset = scoring.read_data()
    if not dataset.test:
        raise UsageError(f"{dataset.root} has no test images to score. List some in a manifest, and set data.manifest.")
    # The label file is all that tells of the training images where the model does not remember them.
    by_name = {}
    if not (folder or model.trained_on):
        logger.warning(
            "%s does not record its training images. Make sure that these test people are not among them.", path
        )
    elif folder and not model.trained_on and scoring.config.data.name == last_name(read_layers(folder.config), "data"):
        by_name = read_labels(folder.labels)
    test = digests(dataset, dataset.test)
    seen = [*model.trained_on, *(digest.file for record, digest in test.items() if record.path in by_name)]
    refuse_seen("The model trained on", seen, dataset, test)
    if folder:
        _refuse_trained_people(folder, dataset, registry)
    named = read_overrides(overrides).value.get("data")
    size = scoring.config.data.size if isinstance(named, dict) and "size" in named else None
    preprocessing = replace(model.preprocessing, size=(size[0], size[1])) if size else model.preprocessing
    return {
        "format": formats.RESULTS.version,
        "results": Scorer(scoring, dataset, preprocessing).score(model.encoder, model.mirror),
        "data": {"name": scoring.config.data.name, **dataset.details, "fingerprint": dataset.fingerprint()},
        "size": list(preprocessing.size),
        "model": model.digest,
        "precision": scoring.runtime.precision,
        "versions": versions(),
        "run": str(folder.path if folder else path),
        **({"checkpoint": "last epoch"} if folder else {}),
    }


def _run_of(path: Path) -> RunFolder | None:
    """None for a model file that stands alone. A run's own model is scored as that run, under all of its checks."""
    if not path.is_file():
        return RunFolder.existing(path)
    folder = RunFolder(path.parent)
    return folder if path == folder.model and folder.results.exists() and folder.config.exists() else None


def _refuse_trained_people(folder: RunFolder, dataset: Dataset, registry: Registry) -> None:
    """A name means one person only within one set: another site may also number its people 1, 2, 3."""
    if not (dataset.names and folder.inputs.exists()):
        return
    inputs = folder.read_inputs()
    people = inputs["people"]
    if people is None:
        # The run is older than this record, so its own manifest has to tell, if that is still there.
        try:
            people = training_people(load_scoring(folder.config, (), registry).read_data())
        except UsageError:
            return
    both = names_of(dataset, dataset.test).intersection(people)
    if both and holds_training_images(dataset, inputs["listing"]):
        raise UsageError(
            f"The model trained on {len(both)} of these test people, such as '{min(both)}', so the score would be "
            "false. If they are other people, give them other names, or a data.root of their own."
        )
