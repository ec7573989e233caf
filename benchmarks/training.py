"""Each method's step and OTLA's epoch, taken from real runs."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import plain
from benchmarks.harness import Bench, Case
from benchmarks.plain import Shape
from reidkit import runs
from reidkit.training import loop
from reidkit.utils.allocator import reusing_memory
from reidkit.utils.arrays import dot_products

RANDOM_WEIGHTS = ["model.weights=none", "train.report=false"]
LABELLED = ["labeler.name=truth", "labeler.epochs=0"]
ALONE = ["method.name=none", "labeler.k1=6", "labeler.k2=2", "labeler.eps=0.5", "labeler.min_samples=2"]
SOURCE = ["source.name=toy", "source.scale=tiny", "source.seed=1", "labeler.pretraining.epochs=0"]
EPOCH_STEPS = {"small": 33, "sysu": 696, "large": 696}
METHODS = {
    # The recipe's overrides, then the paper's image size, images in a pass, passes, and whether it has teachers.
    "otla": (LABELLED, (288, 144), 64),
    "adca": ([*LABELLED, "method.name=adca"], (288, 144), 512),
    "pgm": ([*LABELLED, "method.name=pgm"], (288, 144), 512),
    "asm": ([*LABELLED, "method.name=asm"], (288, 144), 512),
    "bmil": ([*LABELLED, "method.name=bmil", "method.clustering.k1=8", "method.clustering.k2=2"], (288, 144), 384, 2),
    "spcl": (ALONE, (256, 128), 64),
    "hcd": (["labeler.name=hcd", *ALONE], (256, 128), 64),
    "mmt": (["labeler.name=mmt", *ALONE, *SOURCE], (256, 128), 64, 2, True),
}


def shape_of(method: str, bench: Bench) -> Shape:
    """The batch is the paper's at every size. A step's cost hardly depends on the size of the set."""
    _, size, *batch = METHODS[method]
    small = (128, 64) if batch[0] == 64 else (64, 32)
    return Shape("resnet18", small, *batch) if bench.size == "small" else Shape("resnet50", size, *batch)


def steps_of(method: str, bench: Bench) -> int:
    if bench.device.type == "cuda":
        return 12_800 // METHODS[method][2]
    return 6 if bench.size == "small" and METHODS[method][2] == 64 else 3


def settings_of(method: str, bench: Bench, scale: str) -> list[str]:
    shape = shape_of(method, bench)
    sizes = [f"model.backbone={shape.backbone}", f"data.size={list(shape.size)}", f"device={bench.device_name}"]
    return ["data.name=toy", f"data.scale={scale}", *RANDOM_WEIGHTS, *METHODS[method][0], *sizes]


def our_step(method: str, bench: Bench) -> float:
    """In the second epoch, with gathering, augmentation, every loss and the memories. The first pays for compiling."""
    run_epoch, seconds, steps, on_gpu = loop._run_epoch, [], steps_of(method, bench), bench.device.type == "cuda"

    def timed_epoch(*arguments: Any) -> Any:
        means: dict[str, float] = {}
        seconds.append(bench.once(lambda: means.update(run_epoch(*arguments))))
        return means

    stage = "labeler" if "method.name=none" in METHODS[method][0] else "train"
    length = [f"{stage}.epochs=2", f"{stage}.steps={steps}", "train.evaluate_every=0", f"train.compile={on_gpu}"]
    # The memories have their full size only on a GPU, since a CPU would take an hour to fill them.
    settings = settings_of(method, bench, "full" if on_gpu and bench.size != "small" else "tiny")
    with tempfile.TemporaryDirectory() as folder, patch.object(loop, "_run_epoch", timed_epoch):
        runs.train("projects/otla/sysu.yaml", [*settings, *length], output=folder)
    return seconds[-1] / steps


def baseline_step(baseline: Any, method: str, bench: Bench) -> float:
    return baseline(shape_of(method, bench), steps_of(method, bench), bench)


def reusing(bench: Bench) -> float:
    with reusing_memory(bench.device):
        return baseline_step(plain.tuned, "otla", bench)


def arithmetic_rate(bench: Bench, dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product."""
    side = 8192 if bench.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=bench.device).to(dtype)
    return 2 * side**3 / bench.time(lambda: dot_products(matrix, matrix))


def forward_floor(shape: Shape, bench: Bench) -> float:
    """Seconds for one image's forward pass at the rate of a large matrix product."""
    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        plain.resnet(shape.backbone).eval()(torch.empty(1, 3, *shape.size))
    return counter.get_total_flops() / arithmetic_rate(bench, torch.bfloat16 if bench.runtime.bf16 else torch.float32)


def step_floor(method: str, bench: Bench) -> float:
    shape = shape_of(method, bench)
    return forward_floor(shape, bench) * shape.images * shape.passes * (3 + shape.teachers)


def describe_step(method: str, bench: Bench) -> str:
    shape = shape_of(method, bench)
    return f"{shape.backbone}, {shape.passes} x {shape.images} images of {shape.size[0]}x{shape.size[1]}"


def our_epoch(bench: Bench) -> float:
    """The second one: assignment, steps, evaluation and checkpoint."""
    folder, settings = bench.scratch / "epoch", settings_of("otla", bench, bench.pick("small", "full", "full"))
    compiled = f"train.compile={bench.device.type == 'cuda'}"
    runs.train("projects/otla/sysu.yaml", [*settings, "train.epochs=2", compiled], output=folder)
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-2])["seconds"]


def our_closed_form(bench: Bench) -> tuple[float, str]:
    """From decoded images to the fitted model. It needs ImageNet's weights, since its choices follow the features."""
    settings = ["data.name=toy", f"data.scale={bench.pick('small', 'full', 'full')}", f"device={bench.device_name}"]
    results = runs.train("projects/swift/quick.yaml", [*settings, "train.report=false"], output=bench.scratch / "swift")
    return results["training_seconds"], f"R_plq {results['labels']['visible/r_plq']:.2f}"


def epoch_of(step: Callable[[str, Bench], float], bench: Bench) -> tuple[float, str]:
    return EPOCH_STEPS[bench.size] * step("otla", bench), "the steps alone, scaled from one"


CASES = [
    *(
        Case(
            method,
            partial(describe_step, method),
            {
                "reidkit": partial(our_step, method),
                "the papers' way": partial(baseline_step, plain.papers_way, method),
                "tuned plain loop": partial(baseline_step, plain.tuned, method),
                **({"that, reusing memory as reidkit does": reusing} if method == "otla" else {}),
                "arithmetic floor": partial(step_floor, method),
            },
        )
        for method in METHODS
    ),
    Case("swift", lambda bench: "SWIFT quick on the toy set", {"reidkit": our_closed_form}),
    Case(
        "epoch",
        lambda bench: f"OTLA, {EPOCH_STEPS[bench.size]} steps of {describe_step('otla', bench)}",
        {
            "reidkit": our_epoch,
            "the papers' way": partial(epoch_of, partial(baseline_step, plain.papers_way)),
            "tuned plain loop": partial(epoch_of, partial(baseline_step, plain.tuned)),
            "arithmetic floor": partial(epoch_of, step_floor),
        },
    ),
]
