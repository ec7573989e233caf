"""Replaying a function as a CUDA graph, which spares the host its thousands of kernel launches."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

Inputs = TypeVar("Inputs")

WARMUP_CALLS = 3
"""Compilation and cuDNN's tuning happen in these calls, since neither can be captured."""


def replayable(function: Callable[[Inputs], Tensor], device: torch.device) -> Callable[[Inputs], Tensor]:
    """On a GPU, `function` as a CUDA graph. Elsewhere, the function itself."""
    return CudaGraph(function) if device.type == "cuda" else function


class CudaGraph(Generic[Inputs]):
    """Each call has the effect of one call of the function, whose inputs are tensors of unchanging shapes."""

    def __init__(self, function: Callable[[Inputs], Tensor]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()
        self.calls = 0

    def __call__(self, inputs: Inputs) -> Tensor:
        self.calls += 1
        if self.calls <= WARMUP_CALLS:
            return self._warm_up(inputs)
        if self.calls == WARMUP_CALLS + 1:
            self._capture(inputs)
        for fixed, fresh in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            if fixed.shape != fresh.shape:
                raise RuntimeError(f"The graph was captured for the shape {fixed.shape}, and was given {fresh.shape}.")
            fixed.copy_(fresh)
        self.graph.replay()
        return self.output.clone()

    def _warm_up(self, inputs: Inputs) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            output = self.function(inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return output

    def _capture(self, inputs: Inputs) -> None:
        self.inputs = tree_map(torch.clone, inputs)
        try:
            # The thread that prefetches images may pin memory meanwhile, which the default mode forbids.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.output = self.function(self.inputs)
        except RuntimeError as error:
            error.add_note("The step could not be captured as a CUDA graph. train.cuda_graph=false runs it eagerly.")
            raise
