"""Replaying a function as a CUDA graph, which spares the host its thousands of kernel launches."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

WARMUP_CALLS = 2
"""Libraries make their workspaces for a new stream in these calls, which cannot be captured."""
ROOM_BETWEEN_STEPS = 6e9
"""The bytes that embedding and clustering may need beside a graph's private pool."""


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def is_short_of_room(device: torch.device) -> bool:
    """Whether graphs must give back their memory before other work. torch's cache counts as used, which is safe."""
    return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < ROOM_BETWEEN_STEPS


class CudaGraph:
    """Each call has the effect of one call of the function. Building it calls the function a few times."""

    def __init__(self, function: Callable[[Any], Tensor], inputs: Any) -> None:
        self.function, self.inputs, self.graph = function, tree_map(torch.clone, inputs), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        # Each stream has its own cache, so the warm-up could not use what the ordinary steps have freed.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        try:
            with torch.cuda.stream(stream):
                for _ in range(WARMUP_CALLS):
                    function(self.inputs)
                # torch does not recover fully from a failed capture, so its usual cause is looked for first.
                with _refusing_waits():
                    function(self.inputs)
                # The thread that prefetches images may pin memory meanwhile, which the default mode forbids.
                capture = torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local")
                with garbage_kept(), _generator_recovered(), capture:
                    self.output = function(self.inputs)
        finally:
            torch.cuda.synchronize()

    def __call__(self, inputs: Any) -> Tensor:
        fixed, fresh = tree_leaves(self.inputs), tree_leaves(inputs)
        if [each.shape for each in fixed] != [each.shape for each in fresh]:
            return self.function(inputs)
        for place, values in zip(fixed, fresh, strict=True):
            place.copy_(values)
        self.graph.replay()
        return self.output.clone()


@contextmanager
def garbage_kept() -> Iterator[None]:
    """Collect garbage now, and not within the block. Freeing an old graph or kernel would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise an error where the host would wait for the device."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch says that this is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _generator_recovered() -> Iterator[None]:
    """A failed capture can leave the generator's state marked as capturing, and every later draw would then fail."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    spare = generator.clone_state()
    try:
        yield
    except Exception:
        generator.graphsafe_set_state(spare)
        raise
