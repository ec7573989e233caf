"""Start-up, decoding, embedding, checkpoints and the report, through the command line and from Python."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

import reidkit
from benchmarks import crowding, plain
from benchmarks.harness import Bench, Case, Contender
from benchmarks.plain import Shape
from benchmarks.training import forward_floor, settings_of, shape_of
from reidkit import models, runs
from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD
from reidkit.data import ImageSet, Preprocessing, find_images
from reidkit.data.decoding import decode_all
from reidkit.data.toy import Toy
from reidkit.evaluation.protocols import SysuEvaluator
from reidkit.inference import Model, embed
from reidkit.search import Index
from reidkit.training.checkpoint import Checkpoint, Position

Files = Callable[[Bench], list[Path]]


def command(bench: Bench, *words: Any) -> float:
    return python(bench, "-m", "reidkit", *words)


def python(bench: Bench, *words: Any) -> float:
    return bench.once(lambda: subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True))


def toy(bench: Bench) -> Toy:
    return Toy(scale=bench.pick("small", "full", "full"))


def toy_images(bench: Bench) -> list[Path]:
    """At the large size, each of the full set's files ten times."""
    return find_images(toy(bench).read().root) * bench.pick(1, 1, 10)


def training_images(bench: Bench) -> list[Path]:
    dataset = toy(bench).read()
    return [dataset.root / record.path for record in dataset.train]


def searched_images(bench: Bench) -> list[Path]:
    dataset = toy(bench).read()
    search = SysuEvaluator()(dataset)[0]
    return [dataset.root / record.path for record in {*search.queries, *chain(*search.galleries)}]


def save_model(bench: Bench, backbone: str | None = None) -> Path:
    shape = shape_of("otla", bench)
    name, path = backbone or shape.backbone, bench.scratch / "model.safetensors"
    encoder = models.Encoder(getattr(models, name)())
    Model(encoder, {"name": name, "options": {}}, Preprocessing(shape.size), mirror=False).save(path)
    return path


def short_settings(bench: Bench) -> list[str]:
    """On a GPU the step is compiled, as it is in a run of the paper's length."""
    length = ["train.epochs=1", "train.steps=1", f"train.compile={bench.device.type == 'cuda'}"]
    return [*settings_of("otla", bench, bench.pick("tiny", "full", "full")), *length]


def short_run(bench: Bench, name: str, *overrides: str) -> float:
    where = ["--config", "projects/otla/sysu.yaml", "--output", bench.scratch / name, "--resume"]
    return command(bench, "train", *where, *short_settings(bench), *overrides)


def first_step(bench: Bench) -> tuple[float, str]:
    return short_run(bench, "second", "train.evaluate_every=0"), "a whole run of one step, to its results"


def our_decoding(bench: Bench) -> float:
    paths, preprocessing = toy_images(bench), Preprocessing(shape_of("otla", bench).size)
    os.environ["REIDKIT_CACHE"] = str(bench.scratch / "cache")
    return bench.once(lambda: decode_all(paths, preprocessing))


def looped_decoding(bench: Bench) -> float:
    paths, size = toy_images(bench), shape_of("otla", bench).size[::-1]
    sample = paths[:5_000]
    seconds = bench.once(lambda: np.stack([Image.open(path).convert("RGB").resize(size) for path in sample]))
    return seconds * len(paths) / len(sample)


def embedded(bench: Bench) -> tuple[Shape, int]:
    return shape_of("otla", bench), bench.pick(2_048, 256, 256) * (1 if bench.device.type == "cpu" else 64)


def rate(count: int, seconds: float) -> tuple[float, str]:
    return seconds, f"{count / seconds:,.0f} images/s"


def our_embedding(bench: Bench) -> tuple[float, str]:
    (shape, count), runtime = embedded(bench), bench.runtime
    encoder = models.Encoder(getattr(models, shape.backbone)(), bf16=runtime.bf16).to(runtime.device)
    pixels = torch.randint(256, (count, *shape.size, 3), dtype=torch.uint8)
    images = ImageSet(pixels, torch.zeros(count), "visible", runtime.device)
    return rate(count, bench.time(lambda: embed(encoder, images)))


@torch.no_grad()
def plain_embedding(tuned: bool, bench: Bench) -> tuple[float, str]:
    (shape, count), layout = embedded(bench), torch.channels_last if tuned else torch.contiguous_format
    network = plain.resnet(shape.backbone, None).eval().to(bench.device, memory_format=layout)
    batch = torch.randn(32 if bench.device.type == "cpu" else 512, 3, *shape.size).to(
        bench.device, memory_format=layout
    )
    with torch.autocast(bench.device.type, torch.bfloat16, enabled=tuned and bench.runtime.bf16):
        return rate(count, bench.time(lambda: network(batch)) * count / len(batch))


def embedding_floor(bench: Bench) -> tuple[float, str]:
    shape, count = embedded(bench)
    return rate(count, count * forward_floor(shape, bench))


def embed_files(through_command: bool, bench: Bench) -> tuple[float, str]:
    paths, model = toy_images(bench), save_model(bench)
    if through_command:
        options = ["--modality", "visible", "--output", bench.scratch / "a.npz", "--device", bench.device_name]
        return rate(len(set(paths)), command(bench, "embed", model, paths[0].parents[2], *options))
    opened = reidkit.load(model, device=bench.device_name)
    return rate(len(paths), bench.once(lambda: opened.embed(paths, modality="visible")))


def loader_embedding(files: Files, bench: Bench) -> tuple[float, str]:
    paths, shape = files(bench), shape_of("otla", bench)
    steps = [Image.open, transforms.Resize(shape.size), transforms.ToTensor()]
    view = transforms.Compose([*steps, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    options = {"num_workers": min(4, os.cpu_count() or 1), "multiprocessing_context": "fork"}
    loader = DataLoader(paths, 64, collate_fn=lambda batch: torch.stack(list(map(view, batch))), **options)
    network = plain.resnet(shape.backbone, None).eval().to(bench.device).requires_grad_(False)
    return rate(len(paths), bench.once(lambda: [network(batch.to(bench.device)).cpu() for batch in loader]))


def files_floor(files: Files, bench: Bench) -> tuple[float, str]:
    count = len(files(bench))
    return rate(count, count * forward_floor(shape_of("otla", bench), bench))


def embedding_alone(files: Files) -> dict[str, Contender]:
    return {
        "float32 and a DataLoader, embedding alone": partial(loader_embedding, files),
        "arithmetic floor": partial(files_floor, files),
    }


def toy_settings(bench: Bench) -> list[str]:
    return [f"data.scale={toy(bench).scale}", f"device={bench.device_name}"]


def evaluation(through_command: bool, bench: Bench) -> float:
    run, settings = bench.scratch / "first", toy_settings(bench)
    if through_command:
        return command(bench, "evaluate", run, *settings)
    return bench.once(lambda: runs.evaluate_run(run, settings))


def labelling(through_command: bool, bench: Bench) -> float:
    recipe, shape, output = "projects/pgm/sysu.yaml", shape_of("otla", bench), mkdtemp(dir=bench.scratch)
    settings = ["data.name=toy", *toy_settings(bench), "model.weights=none", "labeler.mirror=false"]
    settings += [f"model.backbone={shape.backbone}", f"data.size={list(shape.size)}"]
    if through_command:
        return command(bench, "label", "--config", recipe, "--output", output, *settings)
    return bench.once(lambda: runs.preview_labels(recipe, settings, output=output))


def training_state(bench: Bench) -> dict[str, torch.Tensor]:
    """Weights and Adam's two moments."""
    weights = plain.resnet(shape_of("otla", bench).backbone).to(bench.device, memory_format=torch.channels_last)
    return {f"{copy}.{name}": value.clone() for copy in range(3) for name, value in weights.state_dict().items()}


def checkpoint(ours: bool, bench: Bench) -> float:
    state, path = training_state(bench), bench.scratch / "checkpoint"
    return bench.time(lambda: Checkpoint(path, "").save(state, Position()) if ours else torch.save(state, path))


def checkpoint_floor(bench: Bench) -> tuple[float, str]:
    content = os.urandom(sum(value.nbytes for value in training_state(bench).values()))

    def write() -> None:
        with (bench.scratch / "bytes").open("wb", buffering=0) as file:
            file.write(content)
            os.fsync(file.fileno())

    return bench.time(write), "as many bytes in one flushed write"


def report(through_command: bool, bench: Bench) -> float:
    from reidkit.runs.reporting import report

    run, device = bench.scratch / "first", f"device={bench.device_name}"
    return command(bench, "report", run, device) if through_command else bench.once(lambda: report(run, [device]))


def help_page(bench: Bench) -> float:
    return min(command(bench, "--help") for _ in range(5))


def importing_torch(bench: Bench) -> float:
    return python(bench, "-c", "import torch, torchvision")


def one_image(name: str, bench: Bench) -> float:
    """The best of three runs of a command, on an index of a hundred images."""
    model, paths, index = save_model(bench), toy_images(bench), bench.scratch / "index"
    if name == "search":
        Index(index, model, device=bench.device_name).add(paths[:100], modality="visible")
    words = [index, paths[0]] if name == "search" else [model, paths[0], "--output", bench.scratch / "one.npz"]
    return min(command(bench, name, *words, "--modality", "infrared", "--device", bench.device_name) for _ in range(3))


def importing_torch_alone(bench: Bench) -> float:
    return min(python(bench, "-c", "import torch") for _ in range(3))


def first_run(bench: Bench) -> None:
    short_run(bench, "first")


def network(bench: Bench) -> str:
    shape = shape_of("otla", bench)
    return f"{shape.backbone} at {shape.size[0]}x{shape.size[1]}"


CASES = [
    Case(
        "start",
        lambda bench: f"on decoded data, {network(bench)}",
        {"reidkit train": first_step, "reidkit --help": help_page, "importing torchvision": importing_torch},
        first_run,
    ),
    Case(
        "one-image",
        lambda bench: f"a whole command, {network(bench)}",
        {
            "reidkit search": partial(one_image, "search"),
            "reidkit embed": partial(one_image, "embed"),
            "importing torch": importing_torch_alone,
        },
    ),
    *crowding.CASES,
    Case(
        "decode",
        lambda bench: f"{bench.pick('2,944', '44,745', '447,450')} files for {network(bench)}",
        {
            "reidkit, first time": our_decoding,
            "reidkit, again": our_decoding,
            "Pillow in a loop, from a sample": looped_decoding,
        },
    ),
    Case(
        "embed",
        lambda bench: f"decoded images, {network(bench)}",
        {
            "reidkit": our_embedding,
            "float32": partial(plain_embedding, False),
            "bf16, channels-last": partial(plain_embedding, True),
            "arithmetic floor": embedding_floor,
        },
    ),
    Case(
        "embed-files",
        lambda bench: f"files, {network(bench)}",
        {
            "reidkit.load().embed()": partial(embed_files, False),
            "reidkit embed": partial(embed_files, True),
            **embedding_alone(toy_images),
        },
    ),
    Case(
        "evaluate",
        lambda bench: f"from files to scores, {network(bench)}",
        {
            "from Python": partial(evaluation, False),
            "reidkit evaluate": partial(evaluation, True),
            **embedding_alone(searched_images),
        },
        first_run,
    ),
    Case(
        "label",
        lambda bench: f"from files to contact sheets at each eps, {network(bench)}",
        {
            "from Python": partial(labelling, False),
            "reidkit label": partial(labelling, True),
            **embedding_alone(training_images),
        },
    ),
    Case(
        "checkpoint",
        network,
        {
            "reidkit, flushed to the disk": partial(checkpoint, True),
            "torch.save, not flushed": partial(checkpoint, False),
            "disk floor": checkpoint_floor,
        },
    ),
    Case(
        "report", network, {"from Python": partial(report, False), "reidkit report": partial(report, True)}, first_run
    ),
]
