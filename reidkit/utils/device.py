"""Where and how the arithmetic runs: device, precision and random numbers."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch

from reidkit.errors import UsageError, suggest
from reidkit.utils.gpus import select_device

Precision = Literal["auto", "bf16", "fp16", "fp32"]


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    """That of backbones: bf16, fp16 or fp32. Heads, losses and memories are always float32."""

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto") -> "Runtime":
        if precision not in get_args(Precision):
            raise UsageError(f"Unknown precision '{precision}'. {suggest(precision, get_args(Precision))}")
        chosen = select_device(device)
        return cls(chosen, _fastest_precision(chosen) if precision == "auto" else precision)

    @property
    def bf16(self) -> bool:
        """Whether backbones run in half precision, of either kind."""
        return self.precision != "fp32"

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Let a run reseed the global generators and tune cuDNN, then put everything back."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(torch.random.fork_rng(gpus))
            if gpus:
                stack.enter_context(torch.cuda.device(self.device))
                stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = True
            yield

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Turn running out of memory into advice."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            # torch's CPU allocator raises a plain RuntimeError.
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
                raise
            where = self.device if isinstance(error, torch.OutOfMemoryError) else "This machine"
            remedies = "; or ".join(["--resume with a lower memory=GB, which recomputes activations", *self.remedies()])
            raise UsageError(f"{where} has too little memory for this recipe. Try {remedies}.") from error

    def remedies(self) -> list[str]:
        """Return the changes that let a recipe run in less memory."""
        gpu = self.device.type == "cuda"
        half = "fp16" if gpu and _fastest_precision(self.device) != "bf16" else "bf16"
        return [
            *([] if self.bf16 else [f"precision={half}, which halves the activations"]),
            *(["more GPUs under torchrun, which share the same batch"] if gpu else []),
            "a smaller data.size or model.backbone",
            "smaller batches (the stage's sampler.* keys), with optimizer.lr lowered and the steps raised to match",
        ]

    def reseed(self, *key: object) -> np.random.Generator:
        """Make all later draws a function of `key` alone, which is why checkpoints need no random state."""
        seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return np.random.default_rng(seed)


def _fastest_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    # Tensor cores came with Volta, and bfloat16 with Ampere.
    generation = torch.cuda.get_device_capability(device)[0]
    return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
