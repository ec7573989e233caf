"""The papers' figures, as PNG files."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib

from reidkit import formats
from reidkit.errors import UsageError
from reidkit.figures import curves, pictures, sweeps
from reidkit.files import read_json, replacing
from reidkit.registry import Registry
from reidkit.runs.folder import RunFolder
from reidkit.runs.reproducing import SUMMARY_FILE

__all__ = ["draw", "style"]


def style() -> AbstractContextManager[None]:
    # Names of runs and rows are text, even with dollar signs in them.
    settings: Any = {"text.parse_math": False, "figure.constrained_layout.use": True, "svg.hashsalt": "reidkit"}
    return matplotlib.rc_context(settings | {"svg.fonttype": "none"})


def draw(folders: Sequence[Path], output: Path | None = None, *, registry: Registry | None = None) -> list[Path]:
    """Draw whichever figures the runs, or one reproduced table, have the data for."""
    first, written = folders[0], []
    with style():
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
                figures |= pictures.from_run(runs[0], registry or Registry.discover())
        for name, figure in figures.items():
            if figure is not None:
                written.append((output or first / "figures") / f"{name}.png")
                with replacing(written[-1]) as scratch:
                    figure.savefig(scratch, format="png", dpi=150)
    return written
