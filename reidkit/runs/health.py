"""Measuring the figures behind a run's verdict. Nothing here reads an identity or a test image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reidkit.assigners import TrueAssigner
from reidkit.clustering import mutual_links
from reidkit.clustering.linking import CLEAR_MARGIN
from reidkit.config import Experiment
from reidkit.data import MODALITIES, Dataset, ImageSet, Modality
from reidkit.data.formats import read_image
from reidkit.evaluation import evaluate
from reidkit.evaluation.health import judge
from reidkit.inference import embed
from reidkit.labels import centroids, cluster_count, commonest, places_within
from reidkit.models import Encoder
from reidkit.runs.inputs import Inputs
from reidkit.runs.witness import Side, own_clusters, whitened_centroids, witness
from reidkit.training import Method
from reidkit.utils.arrays import evenly
from reidkit.utils.distributed import alone
from reidkit.utils.files import read_description

GLANCE = 24
"""The images of a modality that are looked at for their colour, shape and spread."""
WITNESSED, FEWEST, MOST = 400, 3, 8
"""The witness sees about this many images of each side, within these bounds for one cluster."""
PAIRS, PAIR_IMAGES = 24, 4
NEAREST = 3
"""A person is often a cluster for each camera, so a link to any of this many nearest clusters is no contradiction."""
FEWEST_CLUSTERS = 4


def image_figures(dataset: Dataset, modalities: Sequence[Modality] = MODALITIES) -> dict[str, float]:
    """Return how coloured each modality's training images are, and the share that look like whole frames."""
    figures: dict[str, float] = {}
    for modality in modalities:
        if records := dataset.training(modality):
            images = (read_image(dataset.root / records[row].path) for row in evenly(len(records), GLANCE).tolist())
            seen = [(_colour(np.asarray(each.resize((32, 64)))), _is_frame(*each.size)) for each in images]
            colours, frames = zip(*seen, strict=True)
            figures |= {f"{modality}/colour": float(np.median(colours)), f"{modality}/frames": float(np.mean(frames))}
    return figures


def examine(
    experiment: Experiment,
    method: Method,
    start: Encoder,
    images: Mapping[Modality, ImageSet],
    inputs: Inputs,
    known: Mapping[str, float],
) -> dict[str, Any]:
    """Return the `health` of a trained method, given its untrained encoder and the `image_figures`."""
    labels = {modality: values.cpu() for modality, values in method.labels().items() if modality in images}
    with alone():
        figures = {**known, "spread": min(_spread(method.encoder, each) for each in images.values())}
        for modality, values in labels.items():
            sizes = values[values >= 0].unique(return_counts=True)[1].tolist()
            figures[f"{modality}/largest_share"] = max(sizes, default=0) / len(values)
            figures[f"{modality}/outlier_share"] = 1 - sum(sizes) / len(values)
        if blind := _why_no_witness(experiment, inputs):
            return judge(figures, blind)
        encoder = witness(experiment)
        if "infrared" in images and "visible" in labels and _assigns_images(experiment):
            labels["infrared"] = own_clusters(encoder, images["infrared"], cluster_count(labels["visible"]))
        sides = _sides(images, labels)
        if blind := _too_few(sides):
            return judge(figures, blind)
        return judge(figures | _testimony(encoder, method, start, sides))


def _assigns_images(experiment: Experiment) -> bool:
    """Images that were put in the visible class that they resemble would seem to confirm it, whoever they show."""
    return "infrared" not in experiment.method.modalities and not isinstance(experiment.assigner, TrueAssigner)


def _sides(images: Mapping[Modality, ImageSet], labels: Mapping[Modality, Tensor]) -> list[Side]:
    """The two sets of clusters to match. With one modality they are the two halves of each cluster."""
    sides = []
    for modality, each in images.items():
        values = labels.get(modality, torch.full((len(each),), -1))
        rows = (values >= 0).nonzero()[:, 0]
        side = Side(each, rows, values[rows].unique(return_inverse=True)[1])
        sides.append(side.among((side.labels.bincount() > 1).nonzero()[:, 0]) if len(rows) else side)
    if len(sides) == 1:
        (side,) = sides
        first = 2 * places_within(side.labels) < side.labels.bincount()[side.labels]
        return [side.where(first), side.where(~first)]
    return sides


def _why_no_witness(experiment: Experiment, inputs: Inputs) -> str | None:
    if experiment.weights == "none":
        return "random starting weights cannot tell a right match from a wrong one. Set model.weights=imagenet."
    if experiment.weights != "imagenet":
        files = {line.split()[0] for line in inputs.listing.values()}
        if files.intersection(read_description(Path(experiment.weights)).get("trained_on", ())):
            return (
                "its starting weights were trained on these images, and would confirm their own mistakes. Go by the "
                "verdict of the run that made them."
            )
    return None


def _too_few(sides: Sequence[Side]) -> str | None:
    for side in sides:
        if len(side.labels.unique()) < FEWEST_CLUSTERS:
            return (
                f"there are fewer than {FEWEST_CLUSTERS} {side.images.modality} clusters. Add images of more "
                "people, or list a few as test rows in a manifest."
            )
    return None


def _testimony(witness: Encoder, method: Method, start: Encoder, sides: Sequence[Side]) -> dict[str, float]:
    """How many clusters the witness matches clearly, and what the model and the run's links make of those pairs."""
    across = sides[0].images is not sides[1].images
    seen = [side.thinned(min(MOST, max(FEWEST, WITNESSED // cluster_count(side.labels)))) for side in sides]
    features = [embed(witness, side.subset(grey=across)).cpu().nan_to_num_() for side in seen]
    centres = whitened_centroids(features, [side.labels for side in seen])
    first, second, margins = mutual_links(*centres)
    clear = margins > CLEAR_MARGIN if across else first == second
    first, second = first[clear], second[clear]
    figures: dict[str, float] = {"clusters": min(map(len, centres)), "confirmed": len(first)}
    if len(first) == 0:
        return figures

    some = evenly(len(first), PAIRS)
    pairs = [side.among(each[some]).thinned(PAIR_IMAGES) for side, each in zip(sides, (first, second), strict=True)]
    figures["separation"], figures["model_agreement"] = _separation(method.encoder, pairs)
    figures["starting_separation"] = _separation(start, pairs)[0]
    if across and (links := method.links()) is not None:
        visible, infrared = sides
        classes = commonest(method.labels()["visible"].cpu()[visible.rows], visible.labels, len(centres[0]))
        linked = commonest(links.cpu()[infrared.rows], infrared.labels, len(centres[1]))[second[some]]
        nearest = classes[(centres[1][second[some]] @ centres[0].T).topk(NEAREST).indices]
        if (linked >= 0).any():
            figures["link_agreement"] = float((nearest == linked[:, None]).any(dim=1)[linked >= 0].double().mean())
    return figures


def _separation(encoder: Encoder, pairs: Sequence[Side]) -> tuple[float, float]:
    """The mAP of one side's images against the other's, and the share of pairs whose centroids find each other."""
    (gallery, gallery_ids), (query, query_ids) = (
        (embed(encoder, side.subset()).cpu().nan_to_num_(), side.labels) for side in pairs
    )
    distance = -query @ gallery.T
    score = evaluate(distance=distance, query_ids=query_ids, gallery_ids=gallery_ids, protocol="regdb").mAP
    cosines = centroids(query, query_ids) @ centroids(gallery, gallery_ids).T
    # One other cluster may come first, since it may be the same person under another camera.
    return score, float(((cosines >= cosines.diagonal()[:, None]).sum(dim=1) <= 2).double().mean())


def _spread(encoder: Encoder, images: ImageSet) -> float:
    """The total variance of unit embeddings: near 1 if they point everywhere, and 0 if they are all alike."""
    rows = evenly(len(images), GLANCE)
    return float(embed(encoder, Side(images, rows, rows).subset()).nan_to_num_().var(dim=0, correction=0).sum())


def _colour(pixels: np.ndarray) -> float:
    """The deviation of the pixels from their main line in RGB, so that a tinted image is still monochrome."""
    return float(np.sqrt(max(0, np.linalg.eigvalsh(np.cov(pixels.reshape(-1, 3).T))[1])))


def _is_frame(width: int, height: int) -> bool:
    """The smallest common thermal sensor is 160x120, and a phone held upright gives 720x1280 or more."""
    return (width >= 160 and width >= 1.2 * height) or (width >= 720 and width >= 0.55 * height)
