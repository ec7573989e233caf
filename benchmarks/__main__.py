"""Time reidkit beside its baselines. Work that takes a GPU seconds can take a CPU hours, so choose by name there."""

import argparse
import os
import tempfile
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import clustering, commands, cropping, exporting, scoring, searching, training
from benchmarks.harness import Bench, Case, Measure, apart, measure

CASES = [
    *training.CASES,
    *clustering.CASES,
    *scoring.CASES,
    *commands.CASES,
    *cropping.CASES,
    *searching.CASES,
    *exporting.CASES,
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(case.name for case in CASES)}")
    parser.add_argument("--size", action="append", choices=("small", "sysu", "large"), help="default: all three")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if unknown := set(args.names) - {case.name for case in CASES}:
        parser.error(f"there is no benchmark {min(unknown)}")
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, device {args.device}. Memory is the peak, in GB.")
    for size in args.size or ("small", "sysu", "large"):
        with tempfile.TemporaryDirectory() as scratch:
            for case in CASES:
                if case.name in args.names or not args.names:
                    run(case, Bench(size, args.device, Path(scratch)))


def run(case: Case, bench: Bench) -> None:
    if case.prepare:
        apart(case.prepare, bench)
    rows, ours = [], None
    for number, (name, contender) in enumerate(case.contenders.items()):
        try:
            found = apart(measure, contender, bench)
        except BrokenProcessPool:
            found = Measure(None, "killed, most likely for lack of memory")
        ours = found.seconds if number == 0 else ours
        ratio = found.seconds / ours if found.seconds and ours else None
        memory = [amount / 1e9 or None for amount in (found.host_bytes, found.device_bytes)]
        rows.append([name, found.seconds, ratio, *memory, found.remark])
    header = [f"{case.name}, {bench.size}: {case.describe(bench)}", "seconds", "ratio", "host", "GPU", ""]
    print("", tabulate(rows, header, floatfmt=".3g"), sep="\n", flush=True)


if __name__ == "__main__":
    main()
