"""Keeping freed memory for the next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The parameters of mallopt(3).
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
KEEPING = {MMAP_MAX: 0, TRIM_THRESHOLD: -1}
USUAL = {MMAP_MAX: 65_536, MMAP_THRESHOLD: 2**25, TRIM_THRESHOLD: 2**26}
"""glibc cannot report its settings. These are where its own adjustment ends up once large blocks have been freed."""


@contextmanager
def reusing_memory(device: torch.device, *, worthwhile: bool = True) -> Iterator[None]:
    """glibc returns each large tensor to the kernel, and faulting it in again can take half of a CPU's step."""
    if not worthwhile or device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    glibc = ctypes.CDLL(None)
    try:
        for setting in KEEPING.items():
            glibc.mallopt(*setting)
        yield
    finally:
        for setting in USUAL.items():
            glibc.mallopt(*setting)
        glibc.malloc_trim(0)
