"""Figures that need a finished run's images."""

import random
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from reidkit.data import MODALITIES, Dataset, Modality, Preprocessing
from reidkit.data.decoding import decode
from reidkit.inference import Model
from reidkit.reports.clusters import contact_sheets

Item = TypeVar("Item")

PEOPLE, IMAGES_EACH = 20, 15
CLUSTERS, MEMBERS = 8, 12
THUMBNAIL = Preprocessing((128, 64))


def tsne(model: Model, dataset: Dataset) -> Figure:
    """Randomly chosen test people: a colour is a person, and a shape is a modality."""
    from sklearn.manifold import TSNE  # It takes a second to load, and a report does not need it.

    rng = random.Random(0)
    people = _sample(rng, sorted({record.identity for record in dataset.query}), PEOPLE)
    chosen = {
        modality: [
            record
            for person in people
            for record in _sample(rng, [each for each in records if each.identity == person], IMAGES_EACH)
        ]
        for modality in MODALITIES
        if (records := dataset.testing(modality))
    }
    features = torch.cat(
        [model.embed([dataset.root / each.path for each in records], modality=name) for name, records in chosen.items()]
    )
    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features.numpy())
    figure = Figure(figsize=(6, 6))
    axes = figure.add_subplot(title="t-SNE of test images, coloured by person", xticks=[], yticks=[])
    for (modality, records), marker in zip(chosen.items(), "o^", strict=False):
        own, points = np.split(points, [len(records)])
        colours = [people.index(record.identity) for record in records]
        axes.scatter(
            own[:, 0], own[:, 1], c=colours, cmap="tab20", vmin=0, vmax=PEOPLE - 1, marker=marker, label=modality
        )
    axes.legend()
    return figure


def sample_clusters(dataset: Dataset, labels: Mapping[Modality, Tensor]) -> Figure:
    """Randomly chosen clusters, one to a row, with the modalities side by side."""
    sheets, (height, width) = (
        contact_sheets(dataset, labels, largest=0, others=CLUSTERS, members=MEMBERS),
        THUMBNAIL.size,
    )
    figure = Figure(figsize=(6 * len(sheets), 8))
    for axes, sheet in zip(figure.subplots(1, len(sheets), squeeze=False).flat, sheets, strict=True):
        pixels = np.full((CLUSTERS, height, MEMBERS, width, 3), 255, dtype=np.uint8)
        for row, strip in enumerate(sheet.strips):
            for column, record in enumerate(strip.shown):
                pixels[row, :, column] = decode(dataset.root / record.path, THUMBNAIL)
        axes.imshow(pixels.reshape(CLUSTERS * height, MEMBERS * width, 3))
        axes.set(title=f"{sheet.modality} clusters", xticks=[])
        axes.set_yticks((np.arange(len(sheet.strips)) + 0.5) * height, [str(strip.label) for strip in sheet.strips])
    return figure


def _sample(rng: random.Random, items: list[Item], most: int) -> list[Item]:
    return rng.sample(items, min(most, len(items)))
