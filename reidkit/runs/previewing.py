"""Labels for several values of eps, with no training."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from reidkit.clustering import dbscan
from reidkit.config import Experiment, Overrides, configure, load_experiment, read_overrides
from reidkit.data import Dataset, ImageSet, Modality
from reidkit.errors import UsageError
from reidkit.inference import embed
from reidkit.labeling import Dbscan, JaccardOptions, LabelReader, Samples, call_labeler
from reidkit.labeling.label_files import write_labels
from reidkit.labels import renumber
from reidkit.registry import Registry
from reidkit.reports.clusters import write_cluster_page
from reidkit.runs.diagnostics import describe_labels
from reidkit.runs.folder import default_folders
from reidkit.training import TrainedLabeler

SPREAD = (-0.2, -0.1, 0.0, 0.1, 0.2)
"""Around the recipe's eps."""


def preview_labels(
    config: str | Path,
    overrides: Overrides = (),
    *,
    eps: Sequence[float] = (),
    output: str | Path | None = None,
    registry: Registry | None = None,
) -> list[dict[str, Any]]:
    """Do what `reidkit label` does. Returns a row for each eps and modality, with its counts and files."""
    registry = registry or Registry.discover()
    experiment = load_experiment(config, overrides, registry)
    radii = _radii(experiment, eps)
    folder = Path(output) if output else next(path for path in default_folders(config, "-labels") if not path.exists())
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder, and may hold corrected labels. Choose another --output.")
    dataset, modalities = experiment.read_data(), experiment.method.modalities
    dataset.require_training(modalities)
    with experiment.runtime.borrowed():
        labelings = {modality: _label(experiment, dataset, modality, radii, registry) for modality in modalities}
    rows = []
    for radius in radii:
        name = "labels" if radius is None else f"eps-{radius}"
        labels = {modality: labelings[modality][radius] for modality in modalities}
        files = {"csv": str(folder / f"{name}.csv"), "page": str(folder / f"{name}.html")}
        write_labels(Path(files["csv"]), dataset, labels)
        write_cluster_page(Path(files["page"]), name, dataset, labels)
        rows += [
            {"eps": radius, "modality": modality, **describe_labels(dataset, modality, values), **files}
            for modality, values in labels.items()
        ]
    return rows


def _radii(experiment: Experiment, given: Sequence[float]) -> Sequence[float | None]:
    labeler, name = experiment.labeler, experiment.config.labeler.name
    if labeler is None:
        raise UsageError(f"method.name={experiment.config.method.name} has no labeling stage to preview.")
    tunable = isinstance(labeler, TrainedLabeler) or "eps" in experiment.config.labeler
    if not (isinstance(labeler, JaccardOptions) and tunable):
        if isinstance(labeler, TrainedLabeler):
            raise UsageError(f"labeler.name={name} labels only by training. Add labeler.name=dbscan for a preview.")
        if given:
            raise UsageError(f"labeler.name={name} has no eps. Leave out --eps, or add labeler.name=dbscan.")
        return [None]
    if wrong := [radius for radius in given if not 0 < radius < 1]:
        raise UsageError(f"eps must lie between 0 and 1, and {wrong[0]} does not.")
    own = getattr(labeler, "eps", None) or 0.6
    return sorted(set(given)) or [radius for step in SPREAD if 0 < (radius := round(own + step, 6)) < 1]


def _label(
    experiment: Experiment, dataset: Dataset, modality: Modality, radii: Sequence[Any], registry: Registry
) -> Mapping[float | None, Tensor]:
    labeler: Any = experiment.labeler
    if isinstance(labeler, LabelReader):
        return {None: renumber(labeler.read(dataset, modality))}
    procedure, runtime = experiment.labeler_procedure, experiment.runtime
    assert procedure is not None
    images = ImageSet.load(dataset.root, dataset.training(modality), procedure.preprocessing, runtime.device)
    # The seed of a plain labeler's stage, so that these are the labels of its first epoch.
    runtime.reseed(experiment.config.seed, "labeler")
    features = embed(experiment.encoder(procedure.model), images, mirror=procedure.mirror)
    if type(labeler) is Dbscan or isinstance(labeler, TrainedLabeler):
        graph = cast(JaccardOptions, labeler).graph(features, max(radii))
        least = experiment.config.labeler.min_samples
        return {radius: renumber(dbscan(graph, eps=radius, min_samples=least)).cpu() for radius in radii}
    # Any other labeler, a subclass of Dbscan included, may do more than cut one graph at each radius.
    samples = Samples(images.cameras, modality)
    return {radius: call_labeler(_with_eps(experiment, radius, registry), features, samples).cpu() for radius in radii}


def _with_eps(experiment: Experiment, eps: float | None, registry: Registry) -> Any:
    changes = read_overrides({} if eps is None else {"labeler.eps": eps})
    return configure([*experiment.layers, changes], registry).labeler
