"""Writing a finished run's files, over whatever its owner has done to earlier ones."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from reidkit.config import Experiment
from reidkit.data import Dataset, Modality
from reidkit.errors import UsageError
from reidkit.evaluation.search import FeaturesOf
from reidkit.inference import Model
from reidkit.labeling.label_files import write_labels
from reidkit.runs.folder import RunFolder
from reidkit.utils import formats
from reidkit.utils.files import read_tensors, replacing, write_json


def store(
    folder: RunFolder,
    experiment: Experiment,
    dataset: Dataset,
    model: Model,
    labels: Mapping[Modality, Tensor],
    links: Tensor | None,
    results: dict[str, Any],
    test_features: FeaturesOf,
) -> None:
    """A run that has trained no further keeps its model file and its labels.csv as they are."""
    earlier, same_model = _earlier_results(folder), _is_stored(model, folder)
    pictures = not (folder.results.exists() and folder.report.exists()) or _has_pictures(folder)
    if same_model and folder.labels.exists():
        # The file stays as it was written, which may be in an earlier format.
        results["labels_file"] = earlier.get("labels_file", results["labels_file"])
    with ExitStack() as stack:
        page = stack.enter_context(replacing(folder.report)) if experiment.config.train.report else None
        # Results go first and come back last, so that they never describe another model than the one beside them.
        with replacing(folder.results) as scratch:
            write_json(scratch, results, formats.RESULTS)
            if not (same_model and folder.labels.exists()):
                folder.keep_edited_labels(earlier.get("labels_file"), results["labels_file"])
            folder.results.unlink(missing_ok=True)
            if not (same_model and _scores(earlier) == _scores(results)):
                folder.report.unlink(missing_ok=True)
            folder.write_config(experiment.config)
            if not (same_model and folder.labels.exists()):
                write_labels(folder.labels, dataset, labels, links)
            if not same_model:
                model.save(folder.model)
        if page:
            from reidkit.runs.reporting import examples_of, write_report  # It loads matplotlib, which takes a second.

            examples = examples_of(experiment, model, dataset, labels, test_features) if pictures else None
            write_report(folder, page, examples)


def _earlier_results(folder: RunFolder) -> dict[str, Any]:
    try:
        return folder.read_results()
    except UsageError:  # Resuming is how a missing or damaged file is mended.
        return {}


def _scores(results: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Without the intervals and the open-set scores, which older results lack."""
    return [entry | {"intervals": None, "open_set": None} for entry in results["results"]] if results else None


def _is_stored(model: Model, folder: RunFolder) -> bool:
    try:
        stored, _ = read_tensors(folder.model)
    except UsageError:
        return False
    state = model.encoder.target_state()
    return stored.keys() == state.keys() and all(stored[name].equal(tensor.cpu()) for name, tensor in state.items())


def _has_pictures(folder: RunFolder) -> bool:
    return b"data:image/jpeg" in folder.report.read_bytes()
