"""One optimisation step."""

import importlib.util
import shutil
from collections.abc import Callable

import torch
from torch import Tensor

from reidkit.training.method import Batch, Method, Output
from reidkit.training.optimizer import ScheduledAdam

COMPILE_FROM_IMAGES = 500_000
"""Compiling takes about a minute, which a GPU earns back over a stage of about this many images."""


def worth_compiling(device: torch.device, images: int) -> bool:
    """Whether a stage that will train on this many images should wait for the compiler."""
    if device.type != "cuda" or images < COMPILE_FROM_IMAGES:
        return False
    has_tools = importlib.util.find_spec("triton") and (shutil.which("gcc") or shutil.which("clang"))
    return bool(has_tools) and torch.cuda.get_device_capability(device)[0] >= 8


class Step:
    def __init__(self, method: Method, optimizer: ScheduledAdam, *, compiled: bool = False) -> None:
        self.method, self.optimizer = method, optimizer
        self.forward: Callable[[Batch], Output] = torch.compile(method.forward, dynamic=False) if compiled else method
        self.names: list[str] = []
        """Of the values that a call returns."""

    def __call__(self, batch: Batch) -> Tensor:
        """Train on one batch. The total loss, its terms and the statistics come back, still on the device."""
        output = self.forward(batch)
        losses = torch.stack([output.losses[name] for name in self.method.loss_names])
        total = (losses * self.method.loss_weights).sum()
        total.backward()
        self.optimizer.step()
        self.names = [*(f"loss/{name}" for name in self.method.loss_names), "loss", *output.statistics]
        with torch.no_grad():
            self.method.update(batch, output)
            return torch.stack([*losses, total, *output.statistics.values()])
