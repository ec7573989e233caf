"""Whether a stage should wait for torch's compiler, and whether that can work here."""

import importlib.util
import logging
import os
import shutil
import sysconfig
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

COMPILE_FROM_IMAGES = 500_000
"""Compiling takes about a minute, which a GPU earns back over a stage of about this many images."""


def worth_compiling(device: torch.device, images: int) -> bool:
    """Whether a stage that will train on this many images should be compiled. If it should and cannot, it says why."""
    if device.type != "cuda" or images < COMPILE_FROM_IMAGES or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    if missing := missing_tool():
        logger.warning("The step is not compiled, so it is slower: %s", missing)
    return not missing


def missing_tool() -> str | None:
    """Name what Triton lacks to build a GPU's kernels, with the cure."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed. It comes with torch's builds for Linux."
    if not any(shutil.which(each) for each in (os.environ.get("CC") or "gcc", "clang")):
        return "there is no C compiler. Install gcc."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"Python.h is missing. Install Python's headers, such as python{sysconfig.get_python_version()}-dev."
    return None
