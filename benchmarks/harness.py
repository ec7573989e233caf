"""Running each contender in a process of its own, so that its peak memory is its own."""

import logging
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from reidkit.utils.device import Runtime

PRELOADED = ["reidkit.runs", "reidkit.components", "torch._dynamo"]


@dataclass(frozen=True)
class Bench:
    size: str
    device_name: str
    scratch: Path

    @property
    def runtime(self) -> Runtime:
        return Runtime.select(self.device_name)

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    def pick(self, small: Any, sysu: Any, large: Any) -> Any:
        return {"small": small, "sysu": sysu, "large": large}[self.size]

    def once(self, work: Callable[[], Any]) -> float:
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        began = time.perf_counter()
        work()
        synchronize()
        return time.perf_counter() - began

    def time(self, work: Callable[[], Any]) -> float:
        """Seconds: the median of the calls after the first that fit in two seconds. On a CPU, long work runs once."""
        first, times = self.once(work), []
        if first > 3 and self.device.type == "cpu":
            return first
        while sum(times) < 2 and len(times) < 50:
            times.append(self.once(work))
        return statistics.median(times)


Contender = Callable[[Bench], float | tuple[float, str]]
"""Returns its seconds, perhaps with a remark."""


class Case(NamedTuple):
    name: str
    describe: Callable[[Bench], str]
    contenders: Mapping[str, Contender]
    """The first is reidkit's, with which the others are compared."""
    prepare: Callable[[Bench], Any] | None = None


class Measure(NamedTuple):
    seconds: float | None
    remark: str = ""
    host_bytes: int = 0
    device_bytes: int = 0


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def measure(contender: Contender, bench: Bench) -> Measure:
    torch.manual_seed(0)
    logging.disable(logging.WARNING)
    try:
        with bench.runtime.borrowed():
            outcome = contender(bench)
    except ModuleNotFoundError as error:
        return Measure(None, f"{error.name} is not installed")
    except torch.OutOfMemoryError:
        return Measure(None, "out of memory")
    seconds, remark = outcome if isinstance(outcome, tuple) else (outcome, "")
    host = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    device = torch.cuda.max_memory_allocated(bench.device) if bench.device.type == "cuda" else 0
    return Measure(seconds, remark, 1024 * host, device)
