"""Exporting in int8, which needs a run's images as well as its model."""

from pathlib import Path

from reidkit import export
from reidkit.config import Overrides, load_scoring
from reidkit.errors import UsageError
from reidkit.inference import model_file
from reidkit.registry import Registry
from reidkit.runs.folder import RunFolder


def export_int8(
    run: str | Path, output: str | Path, overrides: Overrides = (), *, registry: Registry | None = None
) -> float:
    """Do what `reidkit export --int8` does, and return the agreement. No test image is used."""
    model, registry = model_file(Path(run)), registry or Registry.discover()
    folder = RunFolder(model.parent)
    config = folder.config if model == folder.model and folder.config.exists() else None
    if not (config or overrides):
        raise UsageError(f"--int8 needs images to calibrate {run} on. Add data.name=folder and data.root=FOLDER.")
    dataset = load_scoring(config, overrides, registry).read_data()
    images = [(dataset.root / record.path, record.modality) for record in dataset.train]
    return export.export_quantised(model, output, images, registry=registry)
