"""The papers' figures, as PNG files."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from reidkit.config import load_scoring
from reidkit.errors import UsageError
from reidkit.inference import Model
from reidkit.registry import Registry
from reidkit.reports import curves, pictures, sweeps
from reidkit.runs.folder import RunFolder
from reidkit.runs.reporting import stored_labels
from reidkit.runs.reproducing import SUMMARY_FILE
from reidkit.utils import formats
from reidkit.utils.files import read_json, replacing


def draw(folders: Sequence[Path], output: Path | None = None, *, registry: Registry | None = None) -> list[Path]:
    """Draw whichever figures the runs, or one reproduced table, have the data for."""
    first, written = folders[0], []
    with curves.style():
        if (first / SUMMARY_FILE).is_file() and len(folders) == 1:
            summary = read_json(first / SUMMARY_FILE, formats.TABLE)
            figures = {"quality_and_accuracy": sweeps.quality_and_accuracy(summary), "sweeps": sweeps.sweeps(summary)}
        else:
            runs = [RunFolder(folder) for folder in folders]
            for run in runs:
                if not run.metrics.is_file():
                    raise UsageError(f"{run.path} is not a run folder: it has no {run.metrics.name}.")
            logs = {str(run.path): run.read_metrics() for run in runs}
            figures = {
                "labels": curves.label_curves(logs),
                "modality_logit": curves.modality_logit(logs),
                "class_sizes": curves.class_sizes(logs[str(first)]),
            }
            if runs[0].results.is_file():
                figures |= _pictures(runs[0], registry or Registry.discover())
        for name, figure in figures.items():
            if figure is not None:
                written.append((output or first / "figures") / f"{name}.png")
                with replacing(written[-1]) as scratch:
                    figure.savefig(scratch, format="png", dpi=150)
    return written


def _pictures(run: RunFolder, registry: Registry) -> dict[str, Figure]:
    scoring = load_scoring(run.config, (), registry)
    dataset = scoring.read_data()
    model = Model.open(run.path, scoring.runtime, registry)
    clusters = pictures.sample_clusters(dataset, stored_labels(run, dataset))
    return {**({"tsne": pictures.tsne(model, dataset)} if dataset.test else {}), "clusters": clusters}
