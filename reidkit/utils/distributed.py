"""The processes that share one run under torchrun.

Each holds all the state and draws the same batches. They share out the work on images and the neighbour search.
"""

import atexit
import faulthandler
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reidkit.errors import UsageError

PATIENCE = timedelta(hours=6)
"""One machine may decode a large set while the others, which have it cached, wait."""
GRACE_SECONDS = 3
"""How long a process that has failed waits for the others as it exits."""


@dataclass(frozen=True)
class World:
    """Every process must make the same calls in the same order. A single process does nothing."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This process's stretch of range(count)."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the processes. So is its gradient."""
        return tensor if self.size == 1 else _Total.apply(tensor)

    def total_(self, tensor: Tensor) -> None:
        """The same in place, with no gradient."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def complete_(self, tensor: Tensor, own: range) -> None:
        """Fill in the rows that are the others' shares."""
        if self.size > 1:
            tensor[: own.start], tensor[own.stop :] = 0, 0
            dist.all_reduce(tensor)

    @torch.no_grad()
    def average_(self, tensors: Sequence[Tensor]) -> None:
        if self.size > 1:
            dist.all_reduce(flat := _join(tensors))
            _split_into(tensors, flat.div_(self.size))

    @torch.no_grad()
    def broadcast_(self, tensors: Iterable[Tensor]) -> None:
        """Take the main process's values. A GPU's atomic additions round at random, and clusters can flip."""
        for tensor in tensors if self.size > 1 else ():
            # Always a copy: a view of a channels-last weight can share its memory under other strides.
            message = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device).copy_(tensor)
            dist.broadcast(message.view(-1).view(torch.uint8), 0)
            tensor.copy_(message)

    @torch.no_grad()
    def broadcast_together_(self, tensors: Sequence[Tensor]) -> None:
        """The same in one broadcast, for many small tensors of one type."""
        if self.size > 1 and tensors:
            self.broadcast_([flat := _join(tensors)])
            _split_into(tensors, flat)

    def on_main(self, action: Callable[[], Any]) -> Any:
        """The main process alone acts. All get its result, which JSON must be able to hold, or its UsageError."""
        if self.size == 1:
            return action()
        try:
            outcome = {"result": action() if self.is_main else None}
        except (UsageError, OSError) as error:
            outcome = {"error": str(error)}
        message = torch.frombuffer(bytearray(json.dumps(outcome).encode()), dtype=torch.uint8)
        self.broadcast_([length := torch.tensor(len(message))])
        self.broadcast_([message := message if self.is_main else message.new_empty(int(length))])
        if "error" in (outcome := json.loads(message.numpy().tobytes())):
            raise UsageError(outcome["error"])
        return outcome["result"]

    def require_same(self, what: str, value: str) -> None:
        differs = self.on_main(lambda: value) != value
        if self.total(torch.tensor(float(differs), device=self.device)):
            raise UsageError(f"The processes of one run must have the same {what}, and these do not.")


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _split_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    for tensor, piece in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
        tensor.copy_(piece.view(tensor.shape))


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor := tensor.clone(memory_format=torch.contiguous_format))
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Total.forward(context, gradient)


_current = ContextVar("world", default=World())  # noqa: B039 - a world is immutable


def current_world() -> World:
    """That of the run in progress. Anywhere else a process works alone, even inside someone else's process group."""
    return _current.get()


@contextmanager
def alone() -> Iterator[None]:
    """Let each process work by itself, for work whose shapes the processes might not agree on."""
    token = _current.set(World())
    try:
        yield
    finally:
        _current.reset(token)


def is_launched() -> bool:
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def joined(device: torch.device) -> Iterator[World]:
    """Work with the other processes of the launch, if there are any."""
    with ExitStack() as stack:
        world = stack.enter_context(_launch(device)) if is_launched() else World()
        stack.callback(_current.reset, _current.set(world))
        yield world


_unfinished = threading.Event()
"""Set while a run is under way, and after one that has failed."""


@contextmanager
def _launch(device: torch.device) -> Iterator[World]:
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        atexit.register(_leave)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # torchrun ends the survivors of a failure by SIGTERM. They wait in C, where no handler of Python's runs.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_DFL))
        _unfinished.set()
        yield World(dist.get_rank(), dist.get_world_size(), device)
        _unfinished.clear()


def _leave() -> None:
    """Close the process group at exit.

    NCCL's shutdown waits for the other processes, which after a failure wait for this one, and torchrun steps in only
    once a process has gone. Aborting the group, as its destructor does, may wait as long, so a watchdog ends the wait.
    """
    with Path(os.devnull).open("w") as nowhere:
        if _unfinished.is_set() or hasattr(sys, "last_value"):  # Python keeps an uncaught exception there.
            sys.stdout.flush()
            faulthandler.dump_traceback_later(GRACE_SECONDS, exit=True, file=nowhere)
        if dist.is_initialized():
            dist.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()
