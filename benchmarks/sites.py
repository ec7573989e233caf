"""Accuracy on harder versions of any data set, as docs/results.md reports it.

    python -m benchmarks.sites VERSION RECIPE OUTPUT [key=value ...]

RECIPE is a config, or `stripes` for the frozen baseline. The overrides name the data set. One line of JSON is printed.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from reidkit import runs
from reidkit.config import load_experiment
from reidkit.data import MODALITIES, UNKNOWN, Dataset, ImageSet, Preprocessing, Record
from reidkit.data.formats import read_image
from reidkit.inference import embed
from reidkit.models import Architecture, resnet18, starting_encoder
from reidkit.registry import Registry

SWIFT = "projects/custom/folder.yaml"


def recrop(image: Image.Image, across: float, down: float, zoom: float) -> Image.Image:
    """Crop again with the box moved by shares of its sides, over repeated edge pixels."""
    width, height = image.size
    padded = Image.fromarray(np.pad(np.asarray(image), ((height, height), (width, width), (0, 0)), "edge"))
    x, y = width * (1.5 + across), height * (1.5 + down)
    box = x - zoom * width / 2, y - zoom * height / 2, x + zoom * width / 2, y + zoom * height / 2
    return padded.resize(image.size, Image.Resampling.BICUBIC, box)


class Versions:
    """Each public method is a version. All but `loose` change the training half alone."""

    def __init__(self, data: Dataset, folder: Path) -> None:
        self.data, self.folder, self.rng, self.count = data, folder, random.Random(0), 0
        self.people = {who: place for place, who in enumerate(sorted({each.identity for each in data.train}))}

    def clean(self) -> Dataset:
        return self.data

    def loose(self) -> Dataset:
        """Every box is moved and scaled by up to 15%."""
        parts = {name: getattr(self.data, name) for name in ("train", "query", "gallery")}
        return replace(self.data, **{name: [self._moved(each, 0.15) for each in part] for name, part in parts.items()})

    def messy(self) -> Dataset:
        """A third of the people are in both modalities, a fifth of the crops are junk, and each frame is tripled."""
        sides = ({*MODALITIES}, {"visible"}, {"infrared"})
        kept = [each for each in self.data.train if each.modality in sides[self.people[each.identity] % 3]]
        junk = [
            self._moved(each, 0.4, zoom=self.rng.uniform(0.15, 0.4))._replace(identity=UNKNOWN)
            for each in self.rng.sample(kept, len(kept) // 4)
        ]
        return replace(self.data, train=[self._moved(each, 0.01, noise=2) for each in kept + junk for _ in range(3)])

    def unshared(self) -> Dataset:
        """Nobody is in both modalities."""
        train = [each for each in self.data.train if each.modality == MODALITIES[self.people[each.identity] % 2]]
        return replace(self.data, train=train)

    def tenth_known(self) -> Dataset:
        return self._known(1)

    def three_tenths_known(self) -> Dataset:
        return self._known(3)

    def _known(self, tenths: int) -> Dataset:
        known = set(self.rng.sample(sorted(self.people), round(len(self.people) * tenths / 10)))
        train = [each if each.identity in known else each._replace(identity=UNKNOWN) for each in self.data.train]
        return replace(self.data, train=train)

    def _moved(self, record: Record, most: float, zoom: float | None = None, noise: float = 0) -> Record:
        across, down, growth = (self.rng.uniform(-most, most) for _ in range(3))
        image = recrop(read_image(self.data.root / record.path), across, down, zoom or 1 + growth)
        pixels = np.asarray(image) + np.random.default_rng(self.count).normal(0, noise, (image.height, image.width, 1))
        self.count += 1
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            path := self.folder / f"{self.count}.jpg", quality=92
        )
        return record._replace(path=str(path))


def frozen_stripes(data: Dataset, evaluator: Callable[[Dataset], Any]) -> list[dict[str, Any]]:
    """Eight unit stripes of layers 2 and 3 of an untrained ResNet-18, less their modality's training mean."""
    encoder = starting_encoder(resnet18(), Architecture(layers=(2, 3), stripes=8, neck="none"))

    def features(records: list[Record]) -> torch.Tensor:
        rows = embed(encoder, ImageSet.load(data.root, records, Preprocessing((128, 64)), torch.device("cpu")))
        stripes = (layer.unflatten(1, (8, -1)) for layer in rows.split([8 * 128, 8 * 256], dim=1))
        return torch.cat([F.normalize(each, dim=2).flatten(1) for each in stripes], dim=1)

    vectors = {}
    for modality in MODALITIES:
        tested = data.testing(modality)
        vectors.update(zip(tested, features(tested) - features(data.training(modality)).mean(dim=0), strict=True))
    return [
        search.score(lambda records: torch.stack([vectors[each] for each in records])) for search in evaluator(data)
    ]


def main(version: str, recipe: str, output: str, *overrides: str) -> None:
    registry, folder = Registry.discover(), Path(output).absolute()
    named = [each for each in overrides if each.startswith(("data.", "evaluation.")) and "data.size" not in each]
    base = load_experiment(SWIFT, named, registry)
    (folder / "images").mkdir(parents=True)
    data = replace(base.read_data(), expected={})
    for step in version.split("+"):
        (folder / "images" / step).mkdir()
        data = getattr(Versions(data, folder / "images" / step), step)()

    @dataclass(frozen=True)
    class Version:
        evaluator = base.config.evaluation.name

        def read(self) -> Dataset:
            return data

    registry.add("dataset", "version", Version)
    began, others = time.process_time(), [each for each in overrides if each not in named or "evaluation." in each]
    if recipe == "stripes":
        results = {"results": frozen_stripes(data, base.evaluator)}
    else:
        settings = ["data.name=version", "train.report=false", *others]
        results = runs.train(recipe, settings, output=folder / "run", registry=registry)
    scores = {each["mode"]: [round(100 * each[key], 1) for key in ("rank1", "mAP")] for each in results["results"]}
    summary = {"scores": scores, "seconds": round(time.process_time() - began), "notes": results.get("notes")}
    print(
        json.dumps(
            {"run": [version, recipe, *overrides], **summary, "verdict": results.get("health", {}).get("verdict")}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
