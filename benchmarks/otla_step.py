"""Time OTLA's training step beside plain PyTorch loops, in one run.

    python benchmarks/otla_step.py                  # ResNet-50, 64 images of 288x144
    python benchmarks/otla_step.py model.backbone=resnet18 data.size=[128,64]

Ours is a real run on the toy set, with gathering, augmentation, all seven losses and the optimiser. The plain loops
have only the backbone, cross-entropy and Adam, on a batch that is already on the device.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from tabulate import tabulate

from reidkit.config import Experiment, configure, read_layers, read_overrides
from reidkit.registry import Registry
from reidkit.runs import train
from reidkit.training import loop

RECIPE = "projects/otla/sysu.yaml"
SETTINGS = ["data.name=toy", "data.scale=tiny", "model.weights=none", "labeler.name=truth", "assigner.name=truth"]


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - began


def ours(settings: list[str], steps: int, device: torch.device) -> float:
    """Seconds a step in the second epoch. The first pays for compiling and capturing."""
    run_epoch, seconds = loop._run_epoch, []

    def timed_epoch(*arguments: Any) -> Any:
        result, elapsed = timed(lambda: run_epoch(*arguments), device)
        seconds.append(elapsed)
        return result

    with tempfile.TemporaryDirectory() as folder, patch.object(loop, "_run_epoch", timed_epoch):
        train(RECIPE, [*settings, "train.epochs=2", f"train.steps={steps}", "train.evaluate_every=0"], output=folder)
    return seconds[-1] / steps


def plain(experiment: Experiment, steps: int, tuned: bool) -> float:
    device, backbone = experiment.runtime.device, experiment.backbone()
    layout = torch.channels_last if tuned else torch.contiguous_format
    classifier = torch.nn.Linear(backbone.widths[-1], 395)
    network = torch.nn.ModuleList([backbone, classifier]).to(device, memory_format=layout)
    optimizer = torch.optim.Adam(network.parameters(), weight_decay=5e-4, fused=tuned or None)
    count = 2 * experiment.method.sampler.batch_size
    images = torch.randn(count, 3, *experiment.method.size, device=device).contiguous(memory_format=layout)
    labels = torch.randint(395, (count,), device=device)

    def epoch() -> None:
        for _ in range(steps):
            with torch.autocast(device.type, torch.bfloat16, enabled=tuned and experiment.runtime.bf16):
                loss = F.cross_entropy(classifier(backbone(backbone.stem(images))[-1].mean(dim=(2, 3))), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    with experiment.runtime.borrowed():
        epoch()
        return timed(epoch, device)[1] / steps


def main() -> None:
    settings = [*SETTINGS, *sys.argv[1:]]
    experiment = configure([*read_layers(RECIPE), read_overrides(settings)], Registry.discover())
    device = experiment.runtime.device
    steps = 200 if device.type == "cuda" else 5
    variants = {"eager": ["train.compile=false", "train.cuda_graph=false"]}
    if device.type == "cuda":
        variants |= {"CUDA graph": ["train.compile=false"], "compiled, CUDA graph": ["train.compile=true"]}
    seconds = {
        "plain loop, float32": plain(experiment, steps, False),
        "plain loop, tuned": plain(experiment, steps, True),
    }
    seconds |= {f"reidkit, {name}": ours([*settings, *extra], steps, device) for name, extra in variants.items()}
    rows = [[name, 1000 * each, seconds["plain loop, tuned"] / each] for name, each in seconds.items()]
    print(tabulate(rows, ["step", "ms", "speed against the tuned loop"], floatfmt=("", ".1f", ".2f")))


if __name__ == "__main__":
    main()
