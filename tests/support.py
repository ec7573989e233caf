"""What several test files share."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from reidkit import UsageError
from reidkit.models import Backbone
from reidkit.models.weights import load_weights

REPOSITORY = Path(__file__).parents[1]
GOLDEN = REPOSITORY / "tests" / "golden"

QUICK = [
    "model.weights=none",
    "data.size=[32,16]",
    "device=cpu",
    "precision=fp32",
    "labeler.epochs=2",
    "labeler.steps=2",
    "train.epochs=3",
    "train.steps=2",
    "train.report=false",
    "evaluation.rerank=false",
]
CLUSTERING = ["labeler.k1=6", "labeler.k2=2", "labeler.min_samples=2", "labeler.eps=0.5"]
"""Suits the tiny toy set, which has 8 visible and 4 infrared images of each person."""

SMALL_BATCH = ["batch_size=8", "instances=2"]
DUAL = [
    "model.non_local=0",
    *(f"method.{sampler}.{option}" for sampler in ("sampler", "infrared_sampler") for option in SMALL_BATCH),
]
"""Fits ADCA and its successors to the tiny backbone and the tiny toy set."""
PAIRS = [(labeler, "otla") for labeler in ("spcl", "dbscan", "hcd", "mmt")]
PAIRS += [("dbscan", method) for method in ("adca", "pgm", "asm", "bmil")]
"""Labelers and methods, with each of either at least once."""
SOURCE = ["source.name=toy", "source.scale=tiny", "source.seed=5"]


def labeler_options(name, dual=False):
    """A labeler in miniature. `dual` says that the method labels both modalities."""
    options = [f"labeler.name={name}", *(f"labeler.sampler.{option}" for option in SMALL_BATCH)]
    if name in ("dbscan", "truth") and dual:
        options += [f"labeler.infrared_sampler.{option}" for option in SMALL_BATCH]
    if name == "mmt":
        options += [*SOURCE, "labeler.pretraining.epochs=2", "labeler.pretraining.steps=6"]
    if name == "hcd":
        options += [f"labeler.dynamics.{each}" for each in ("window=8", "attach_neighbours=3", "group_neighbours=3")]
    return options if name == "truth" else [*options, *CLUSTERING]


def combination(labeler, method, assigner=None):
    """The overrides that train this combination in miniature."""
    dual = method not in ("otla", "none")
    options = [*labeler_options(labeler, dual), f"method.name={method}", *(DUAL if dual else [])]
    if method == "bmil":
        options += [each.replace("labeler.", "method.clustering.") for each in CLUSTERING]
    return [*options, f"assigner.name={assigner}"] if assigner else options


OWN = ["model.backbone=tiny", *combination("dbscan", "bmil")]
"""Fits projects/custom to the tiny backbone and the tiny toy set."""


def write_manifest(crops, path=None):
    """With cameras and identities. People 9 to 12 are the test split."""
    lines = ["path,modality,camera,identity,split"]
    for image in sorted(crops.glob("*/*/*.jpg")):
        person, camera, _ = image.name.split("_")
        split = "test" if int(person) > 8 else "train"
        lines.append(f"{image.relative_to(crops).as_posix()},{image.parts[-3]},{camera},{person},{split}")
    (path := path or crops / "manifest.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


class TinyBackbone(Backbone):
    widths = (8, 16, 24)

    def __init__(self):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
            for before, after in zip((3, *self.widths), self.widths, strict=False)
        ]
        self.stem, self.first, self.second = blocks

    def forward(self, stem_output):
        first = self.first(stem_output)
        return [first, self.second(first)]


def golden(name):
    """A reference file, with its arrays as tensors and its scalars as numbers."""
    with np.load(GOLDEN / f"{name}.npz") as file:
        return {
            key: value.tolist() if value.ndim == 0 or value.dtype.kind == "U" else torch.from_numpy(value)
            for key, value in file.items()
        }


def restricted(name):
    """A file that may not be redistributed. The test skips without it."""
    path = Path(os.environ.get("REIDKIT_TEST_DATA", REPOSITORY.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"needs {name} under REIDKIT_TEST_DATA")
    return path


def load_imagenet(backbone):
    """The test skips if the weights are neither cached nor within reach."""
    try:
        load_weights(backbone, "imagenet")
    except UsageError as error:
        if "Could not download" not in str(error):
            raise
        pytest.skip("needs huggingface.co")


def torchrun(*words, cwd, status=0, timeout=900):
    """Two real processes, on gloo over loopback. Returns what they printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    done = subprocess.run(
        [sys.executable, *launch, *words],
        cwd=cwd,
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stderr[-5000:]
    return done.stdout + done.stderr


def assert_near(actual, expected, tolerance=1e-5):
    actual, expected = (
        torch.as_tensor(np.asarray(each) if not torch.is_tensor(each) else each) for each in (actual, expected)
    )
    torch.testing.assert_close(actual.detach().cpu().double(), expected.detach().cpu().double(), atol=tolerance, rtol=0)


def blobs(count, groups, width=16, noise=0.6):
    return F.normalize(torch.randn(groups, width)[torch.randint(groups, (count,))] + noise * torch.randn(count, width))


def dense(graph):
    first, second, twins = graph.first.cpu(), graph.second.cpu(), graph.twins.cpu()
    matrix = torch.ones(graph.size, graph.size, dtype=graph.distances.dtype)
    matrix[first, second] = matrix[second, first] = graph.distances.cpu()
    return matrix[twins][:, twins].fill_diagonal_(0)


def weights(run):
    return load_file(run / "model.safetensors")


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def results(run):
    return json.loads((run / "results.json").read_text())


def log(run, stage=None):
    entries = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [entry for entry in entries if stage in (None, entry["stage"])]


def timeless(run):
    return [{key: value for key, value in entry.items() if key != "seconds"} for entry in log(run)]


def write_regdb(root, toy_root):
    """The tiny toy set in RegDB's layout. Trial 2 tests on people whom trial 1 trains on."""
    (root / "idx").mkdir(parents=True)
    for word, cameras in (("Visible", "1245"), ("Thermal", "36")):
        lines = {}
        for person in range(1, 13):
            (root / word / str(person)).mkdir(parents=True)
            lines[person] = []
            for number, source in enumerate(sorted(toy_root.glob(f"cam[{cameras}]/{person:04d}/*.jpg"))):
                name = f"{word}/{person}/male_front_{word[0].lower()}_{number:05d}_{person}.bmp"
                Image.open(source).save(root / name)
                lines[person].append(f"{name} {person - 1}\n")
        for trial, people in ((1, list(range(1, 13))), (2, list(range(12, 0, -1)))):
            for split, chosen in (("train", people[:8]), ("test", people[8:])):
                text = "".join(line for person in chosen for line in lines[person])
                (root / "idx" / f"{split}_{word.lower()}_{trial}.txt").write_text(text)
    return root
