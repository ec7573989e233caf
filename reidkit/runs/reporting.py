"""A run's report.html."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from reidkit.config import Overrides, Scoring, load_scoring
from reidkit.data import MODALITIES, Dataset, Modality
from reidkit.errors import UsageError
from reidkit.evaluation.search import FeaturesOf
from reidkit.inference import Model
from reidkit.labeling.label_files import read_labels
from reidkit.registry import Registry
from reidkit.reports import curves
from reidkit.reports.clusters import contact_sheets
from reidkit.reports.rendering import chart, write_page
from reidkit.reports.tables import LABEL_COLUMNS, METRICS, score_sentences
from reidkit.runs.examples import embed_records, mutual_matches, retrievals
from reidkit.runs.folder import RunFolder
from reidkit.utils.files import read_text, require_suffix

Item = TypeVar("Item")

EXAMPLES = 5


def report(
    run: str | Path,
    overrides: Overrides = (),
    *,
    output: str | Path | None = None,
    pictures: bool = True,
    registry: Registry | None = None,
) -> Path:
    """Do what `reidkit report` does, and return the page. An unfinished run gets its curves so far."""
    folder, registry = RunFolder.existing(run), registry or Registry.discover()
    require_suffix(page := Path(output or folder.report), ".html")
    if not (pictures and folder.results.exists()):
        write_report(folder, page)
        return page
    scoring = load_scoring(folder.config, overrides, registry)
    try:
        model, dataset = Model.open(folder.path, scoring.runtime, registry), scoring.read_data()
        labels, features_of = stored_labels(folder, dataset), partial(embed_records, model, dataset)
        write_report(folder, page, examples_of(scoring, model, dataset, labels, features_of))
    except UsageError as error:
        raise UsageError(f"{error} For a report without the images, add --no-pictures.") from None
    return page


def write_report(folder: RunFolder, page: Path, examples: dict[str, Any] | None = None) -> None:
    results = folder.read_results() if folder.results.exists() else None
    log = folder.read_metrics() if folder.metrics.exists() else []
    with curves.style():
        figures = {
            "cmc": curves.cmc(results) if results else None,
            "losses": curves.losses(log),
            "labels": curves.label_curves({"": log}),
        }
        charts = {name: chart(figure) for name, figure in figures.items() if figure}
    tables = {"metrics": METRICS, "label_columns": LABEL_COLUMNS, "score_sentences": score_sentences}
    context = {"results": results, "charts": charts, "config": read_text(folder.config), "examples": examples}
    write_page(page, "report.html", title=folder.path.resolve().name, **tables, **context)


def stored_labels(folder: RunFolder, dataset: Dataset) -> dict[Modality, Tensor]:
    by_path = read_labels(folder.labels)
    labels = {
        modality: torch.tensor(
            [by_path.get(record.path, -1) for record in dataset.training(modality)], dtype=torch.long
        )
        for modality in MODALITIES
        if dataset.training(modality)
    }
    if not any((values >= 0).any() for values in labels.values()) and max(by_path.values()) >= 0:
        raise UsageError(f"{dataset.root} does not hold the images that {folder.path} trained on.")
    return labels


def examples_of(
    scoring: Scoring, model: Model, dataset: Dataset, labels: Mapping[Modality, Tensor], test_features: FeaturesOf
) -> dict[str, Any]:
    """The report's pictures."""
    labelled = {modality: values.cpu() for modality, values in labels.items() if (values >= 0).any()}
    examples = {"root": dataset.root, "sheets": contact_sheets(dataset, labelled, largest=2, others=6)}
    if searches := scoring.evaluator(dataset):
        found = retrievals(searches[0], test_features)
        good, bad = [each for each in found if each.rank == 1], [each for each in found if each.rank > 1]
        chosen = {"good": _spread(good), "bad": _spread(bad), "right": len(good), "asked": len(found)}
        return examples | {"retrievals": {"mode": searches[0].mode, **chosen}}
    if len(labelled) < len(MODALITIES):
        return examples
    pairs, possible = mutual_matches(model, dataset, labelled)
    return examples | {"mutual": {"pairs": _spread(pairs), "found": len(pairs), "possible": possible}}


def _spread(items: Sequence[Item]) -> list[Item]:
    """Evenly from the first to the last, so that the examples flatter nothing."""
    places = torch.linspace(0, len(items) - 1, min(EXAMPLES, len(items))).round().long()
    return [items[place] for place in places.tolist()]
