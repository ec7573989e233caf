"""The tensors of a stage that a checkpoint holds."""

from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from reidkit.optim import ScheduledOptimizer
from reidkit.training.method import Method
from reidkit.utils.distributed import current_world

RESIZED = "resized."
"""Marks a buffer that the method has replaced by one of another shape or type. All others must fit as built."""


class State:
    def __init__(self, method: Method, optimizer: ScheduledOptimizer) -> None:
        self.method, self.optimizer = method, optimizer
        self.built = {name: (tensor.shape, tensor.dtype) for name, tensor in method.state_dict().items()}

    def tensors(self) -> dict[str, Tensor]:
        """The current ones. They are looked up each time, since a method may rebind a buffer."""
        own = {
            ("method." if self.built.get(name) == (tensor.shape, tensor.dtype) else RESIZED) + name: tensor
            for name, tensor in self.method.state_dict().items()
        }
        return own | {f"adam.{name}": tensor for name, tensor in self.optimizer.state().items()}

    def make_room(self, checkpoint: Path, device: torch.device) -> None:
        """Give each resized buffer the shape and type that it has in the checkpoint."""
        for name, (shape, dtype) in current_world().on_main(lambda: _resized(checkpoint)).items():
            owner, _, buffer = name.rpartition(".")
            room = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            self.method.get_submodule(owner).register_buffer(buffer, room)


def _resized(checkpoint: Path) -> dict[str, tuple[list[int], str]]:
    tensors = {}
    # Restoring deals with a file that is missing or damaged.
    with suppress(OSError, SafetensorError), safe_open(checkpoint, "pt") as file:
        names = [name for name in file.keys() if name.startswith(RESIZED)]  # noqa: SIM118 - it is no mapping
        tensors = {name.removeprefix(RESIZED): file.get_tensor(name) for name in names}
    return {name: (list(each.shape), str(each.dtype).removeprefix("torch.")) for name, each in tensors.items()}
