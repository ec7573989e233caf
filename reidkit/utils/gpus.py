"""Choosing the device, and saying why a GPU cannot be used."""

import os

import torch

from reidkit.errors import UsageError, suggest
from reidkit.utils.distributed import is_launched


def select_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if gpus and is_launched() and (processes := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
        if name not in ("auto", "cuda") or processes > len(gpus):
            raise UsageError(
                f"Each of the {processes} processes here needs its own GPU, and there are {len(gpus)}. "
                "Leave device at auto, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if name in ("auto", "cuda") and gpus:
        return torch.device("cuda", torch.cuda.current_device())
    if name not in gpus:
        raise UsageError(f"This machine has no device '{name}'. {suggest(name, ['auto', 'cpu', *gpus])}")
    return torch.device(name)
