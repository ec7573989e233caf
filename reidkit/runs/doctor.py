"""What `reidkit doctor` finds out about this installation, in the lines that a bug report needs."""

import logging
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from tabulate import tabulate

from reidkit.config.layers import RECIPES
from reidkit.data import ImageSet
from reidkit.errors import UsageError
from reidkit.inference import Model, embed, folding_fault
from reidkit.registry import KINDS, Registry
from reidkit.runs.fitting import GB, fit_recipe
from reidkit.runs.folder import RunFolder
from reidkit.runs.pipeline import train
from reidkit.runs.scorer import versions
from reidkit.training import proving
from reidkit.training.compiling import missing_tool
from reidkit.utils.device import Runtime
from reidkit.utils.gpus import survey

OPTIONAL = ("timm", "numpy", "triton", "faiss-cpu", "faiss-gpu", "onnxruntime", "onnxruntime-gpu", "av")
USUAL_MEMORY = 12.0
MINIATURE = {
    "data.name": "toy",
    "data.scale": "tiny",
    "model.weights": "none",
    "labeler.name": "truth",
    "labeler.epochs": 2,
    "method.name": "none",
    "train.evaluate_every": 0,
    "train.report": False,
}
"""Self-training on drawn people, which needs no download."""
WORKLOADS = {"cuda": ("resnet50", (256, 128), 64, 20), "cpu": ("resnet18", (128, 64), 16, 3)}
"""The backbone, the image size, the batch and the steps of an epoch."""


def describe_machine(runtime: Runtime, registry: Registry) -> str:
    found = versions()
    for package in OPTIONAL:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    (gpus, faults), cores = survey(), f"{os.cpu_count()} cores, {torch.get_num_threads()} threads"
    rows = [
        ("Versions", ", ".join(f"{name} {number}" for name, number in found.items())),
        ("Plugins", ", ".join(sorted({each.plugin for kind in KINDS for each in registry.components(kind)}))),
        ("System", f"{platform.platform()}, {cores}, {torch.backends.cpu.get_cpu_capability()}"),
        *((name, _describe_gpu(name)) for name in gpus),
        *faults.items(),
        ("Device", f"{runtime.device}, {runtime.precision}" + ("" if gpus or faults else ". No GPU was found.")),
    ]
    return tabulate(rows, tablefmt="plain")


def try_training(runtime: Runtime, registry: Registry, *, compiled: bool) -> tuple[str, bool]:
    """Train and embed for a moment on every fast path. Return what happened, and whether each passed its check."""
    backbone, size, batch, steps = WORKLOADS[runtime.device.type]
    missing = missing_tool() if compiled and runtime.device.type == "cuda" else None
    settings = MINIATURE | {"model.backbone": backbone, "data.size": size, "train.compile": compiled and not missing}
    settings |= {"labeler.steps": steps, "labeler.sampler.batch_size": batch, "labeler.sampler.instances": batch // 8}
    settings |= {"device": str(runtime.device), "precision": runtime.precision}
    with tempfile.TemporaryDirectory() as scratch, _overheard() as records:
        (recipe := Path(scratch, "empty.yaml")).write_text("seed: 0")
        train(recipe, settings, output=(folder := RunFolder(Path(scratch, "run"))).path, registry=registry)
        second_epoch = folder.read_metrics()[1]["seconds"]
        encoder = Model.open(folder.path, runtime, registry).encoder
    trials = [each for each in records if each.name == proving.__name__]
    lines = list(dict.fromkeys(each.getMessage() for each in trials))
    lines += [f"The step cannot be compiled: {missing}"] if missing else []
    fault = folding_fault(encoder, size)
    lines.append(f"The folded network failed its check: {fault}." if fault else "The folded network passed its check.")

    pixels = torch.randint(256, (8 * batch, *size, 3), dtype=torch.uint8, device=runtime.device)
    images = ImageSet(pixels, torch.zeros(len(pixels), dtype=torch.long), "visible", runtime.device)
    for _ in range(2):
        began = time.perf_counter()
        embed(encoder, images).cpu()
    lines.append(
        f"{backbone} at {size[0]}x{size[1]} embeds {len(images) / (time.perf_counter() - began):,.0f} images a second. "
        f"An epoch of {steps} steps of {batch} images takes {second_epoch:.2g} s."
    )
    return "\n".join(lines), not (fault or any(each.levelno >= logging.WARNING for each in trials))


def describe_recipes(runtime: Runtime, registry: Registry, memory: float | None) -> str:
    """Say how each packaged recipe would fit in this memory, which is by default what the GPU has free."""
    on_gpu = runtime.device.type == "cuda"
    if on_gpu and not memory:
        torch.cuda.empty_cache()
        memory = torch.cuda.mem_get_info(runtime.device)[0] / GB
    memory, precision = memory or USUAL_MEMORY, runtime.precision if on_gpu else "bf16"
    alike: dict[tuple[str, str], list[tuple[str, float]]] = {}
    for recipe in packaged_recipes():
        try:
            fit = fit_recipe(recipe, memory, precision=precision, registry=registry)
            peak, verdict = fit.peak, "; ".join(["fits", *fit.measures]) if fit.fits else "does not fit"
        except UsageError as error:
            peak, verdict = 0.0, str(error)
        alike.setdefault((Path(recipe).parent.as_posix(), verdict), []).append((Path(recipe).stem, peak))
    rows = [
        (folder, ", ".join(name for name, _ in each), max(peak for _, peak in each), verdict)
        for (folder, verdict), each in alike.items()
    ]
    title = f"On a GPU with {memory:.1f} GB free, in {precision}, at SYSU-MM01's size. Peaks are counted, not measured."
    return f"{title}\n{tabulate(rows, ('Folder', 'Recipes', 'Most GB', ''), floatfmt='.1f')}"


def packaged_recipes() -> list[str]:
    return [path.relative_to(RECIPES).as_posix() for path in sorted(RECIPES.glob("projects/*/*.yaml"))]


def _describe_gpu(name: str) -> str:
    card = torch.cuda.get_device_properties(name)
    libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / GB:.1f} GB, {libraries}"


@contextmanager
def _overheard() -> Iterator[list[logging.LogRecord]]:
    """Collect reidkit's log, trials that passed included, in place of showing it."""
    logger, handler = logging.getLogger("reidkit"), BufferingHandler(10**6)
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True
