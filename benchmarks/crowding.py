"""Training beside other busy processes. OpenMP reads its settings as torch loads, so each run is a new interpreter."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.harness import Bench, Case
from benchmarks.training import describe_step, settings_of
from reidkit import runs
from reidkit.training import loop

STEPS = 2
CORES = os.cpu_count() or 1
OPENMP_DEFAULTS = {"GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200"}


@contextmanager
def busy(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def step_times(bench: Bench) -> list[float]:
    """OTLA's step alone and then in the crowd, from the second and third epochs of one run."""
    run_epoch, seconds = loop._run_epoch, []

    def timed_epoch(*arguments: Any) -> Any:
        means: dict[str, float] = {}
        with busy(CORES if len(seconds) == 2 else 0):
            seconds.append(bench.once(lambda: means.update(run_epoch(*arguments))) / STEPS)
        return means

    length = ["train.epochs=3", f"train.steps={STEPS}", "train.evaluate_every=0", "train.compile=false"]
    with tempfile.TemporaryDirectory() as folder, patch.object(loop, "_run_epoch", timed_epoch):
        runs.train("projects/otla/sysu.yaml", [*settings_of("otla", bench, "tiny"), *length], output=folder)
    return seconds[1:]


def crowded_step(settings: Mapping[str, str], bench: Bench) -> tuple[float, str]:
    script = "import reidkit, benchmarks.crowding as crowding; crowding.main()"
    words = [sys.executable, "-c", script, bench.size, bench.device_name, str(bench.scratch)]
    printed = subprocess.run(words, env={**os.environ, **settings}, check=True, capture_output=True, text=True).stdout
    alone, crowded = map(float, printed.split()[-2:])
    return crowded, f"{crowded / alone:.2f} times the {alone:.3g} s that it takes alone"


def main() -> None:
    size, device, scratch = sys.argv[1:]
    print(*step_times(Bench(size, device, Path(scratch))))


CASES = [
    Case(
        "crowded",
        lambda bench: f"a step beside {CORES} busy processes, {describe_step('otla', bench)}",
        {"reidkit": partial(crowded_step, {}), "OpenMP's own spinning": partial(crowded_step, OPENMP_DEFAULTS)},
    )
]
