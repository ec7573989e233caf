"""Asking a person about a run's matches, and estimating its accuracy from the answers."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from reidkit.config import Overrides, load_scoring
from reidkit.data import MODALITIES, Record
from reidkit.data.csv_files import read_rows
from reidkit.errors import UsageError
from reidkit.evaluation.reviewing import Estimate, doubtful_pairs, estimate, random_pairs
from reidkit.inference import Model, model_file
from reidkit.labeling.label_files import read_labels, read_links
from reidkit.labeling.pair_files import read_pairs
from reidkit.registry import Registry
from reidkit.reports.review import Question, write_review_page
from reidkit.runs.examples import embed_records
from reidkit.runs.folder import RunFolder
from reidkit.runs.inputs import holds_training_images
from reidkit.utils.files import file_digest, require_suffix


def review(
    run: str | Path,
    overrides: Overrides = (),
    *,
    output: str | Path | None = None,
    random: int = 100,
    chosen: int = 100,
    registry: Registry | None = None,
) -> Path:
    """Do what `reidkit review` does, and return the page. Images that the run has not labelled give no chosen pairs."""
    folder, registry = RunFolder.existing(run), registry or Registry.discover()
    require_suffix(page := Path(output or folder.review), ".html")
    if min(random, chosen) < 0:
        raise UsageError("--random and --chosen are numbers of pairs, so they cannot be negative.")
    scoring = load_scoring(folder.config, overrides, registry)
    model, dataset = Model.open(folder.path, scoring.runtime, registry), scoring.read_data()
    records, sides = dataset.train, _sides(dataset.train)
    trained = not folder.inputs.exists() or holds_training_images(dataset, folder.read_inputs()["listing"])
    trained_on = set(model.trained_on)
    seen = trained or any(file_digest(dataset.root / record.path) in trained_on for record in records)
    features = embed_records(model, dataset, records)
    # Another model draws another sample, so one that was trained on the answers is not judged by the same pairs.
    drawn = random_pairs(features, sides, random, seed=int(model.digest[:8], 16))
    classes = _classes(folder, records) if trained else torch.full_like(sides, -1)
    useful = islice(doubtful_pairs(features, sides, classes, set(chain(*drawn))), chosen)
    samples = (
        [Question(records[one].path, records[other].path, "random") for one, other in drawn],
        [Question(records[one].path, records[other].path, "chosen") for one, other in useful],
    )
    if not (questions := [each for each in chain(*zip_longest(*samples)) if each]):
        raise UsageError("There is no pair to ask about. Give --random a number above 0.")
    about = {"images": "training" if seen else "other", "model": _name(model.digest)}
    write_review_page(page, folder.path.resolve().name, dataset.root, questions, about)
    return page


def reviewed_accuracy(run: str | Path, answers: str | Path) -> tuple[Estimate, bool]:
    """Return the Rank-1 that a file's random sample gives, and whether the run had trained on its images."""
    path, model = Path(answers), _name(file_digest(model_file(Path(run))))
    words = {pair.where: pair.answer for pair in read_pairs(path)}
    counts, trained = Counter[str](), False
    for where, row in read_rows(path, ("first", "second", "answer", "sample")):
        if row["sample"].lower() == "random" and row.get("model", model) == model:
            counts[words.get(where, "unsure")] += 1
            trained |= row.get("images") != "other"
    if not counts["same"] + counts["different"]:
        raise UsageError(
            f"{path} has no answer of same or different in a random sample of this model's matches. "
            f"Answers about another model say nothing of this one: answer the page of `reidkit review {run}`."
        )
    return estimate(counts["same"], counts["different"], counts["unsure"]), trained


def _name(digest: str) -> str:
    """A spreadsheet could take the digest alone for a number."""
    return f"model-{digest}"


def _sides(records: Sequence[Record]) -> Tensor:
    """A match counts across the modalities or, with one modality, across cameras."""
    for sides in ([MODALITIES.index(each.modality) for each in records], [each.camera for each in records]):
        if len(set(sides)) > 1:
            return torch.tensor(sides)
    raise UsageError("A review needs images outside the test split from two modalities, or from two named cameras.")


def _classes(folder: RunFolder, records: Sequence[Record]) -> Tensor:
    """The run's labels in one numbering, in which an infrared image has the visible label that it is linked to."""
    by_path = read_labels(folder.labels), read_links(folder.labels)
    labels, links = (torch.tensor([each.get(record.path, -1) for record in records]) for each in by_path)
    infrared = torch.tensor([record.modality == "infrared" for record in records])
    apart = torch.where(infrared & (labels >= 0), labels + 1 + labels.max(), labels)
    return torch.where(infrared & (links >= 0), links, apart)
