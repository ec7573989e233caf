"""What each command does. Each imports what it needs, so that --help does not wait for torch."""

import json
import logging
import math
import os
from argparse import Namespace
from dataclasses import asdict
from datetime import date

import reidkit
from reidkit.errors import UsageError
from reidkit.registry import KINDS, Registry

logger = logging.getLogger(__name__)


def check(args: Namespace) -> None:
    from reidkit.config import load_experiment
    from reidkit.data.checking import check_dataset
    from reidkit.evaluation.health import image_findings
    from reidkit.reports.tables import findings_table
    from reidkit.runs.health import image_figures

    experiment = load_experiment(args.config, args.overrides, Registry.discover())
    findings = check_dataset(dataset := experiment.read_data())
    print(json.dumps(asdict(findings), indent=2) if args.json else findings_table(findings))
    dataset.require_training(experiment.modalities)
    experiment.evaluator(dataset)
    if findings.unreadable:
        raise UsageError(f"{len(findings.unreadable)} images cannot be read, so training would stop.")
    for finding in image_findings(image_figures(dataset)):
        logger.warning("%s", finding.reason)
    if findings.leaks:
        raise UsageError(f"{len(findings.leaks)} images are in both training and test, so a score would be false.")


def toy(args: Namespace) -> None:
    from reidkit.data.toy import write_toy

    write_toy(args.folder, args.scale, args.seed)
    print(f"The {args.scale} toy set is in {args.folder}, in SYSU-MM01's layout.")


def cache(args: Namespace) -> None:
    from tabulate import tabulate

    from reidkit.data.cache import clear, folder, prune

    if args.clear:
        print(f"Removed {clear() / 1e6:,.1f} MB from {folder()}.")
        return
    rows = [
        (
            os.path.commonpath(entry.paths),
            len(entry.digests),
            f"{entry.size[0]}x{entry.size[1]} {entry.interpolation}",
            math.prod(entry.shape) / 1e6,
            date.fromtimestamp(entry.used),
        )
        for entry in prune()
    ]
    if rows:
        print(tabulate(rows, ("Source", "Images", "Size", "MB", "Last used"), floatfmt=",.1f"), end="\n\n")
    print(f"{folder()} holds {sum(row[1] for row in rows):,} decoded images.")


def label(args: Namespace) -> None:
    from reidkit.reports.tables import preview_table
    from reidkit.runs import preview_labels

    # --eps takes all the words after it, overrides included.
    count = next((place for place, word in enumerate(args.eps) if word[:1].isalpha()), len(args.eps))
    try:
        radii = [float(each) for word in args.eps[:count] for each in word.strip("[]").split(",")]
    except ValueError:
        raise UsageError(f"--eps takes numbers, as in --eps 0.4,0.5,0.6, not {' '.join(args.eps[:count])}.") from None
    print(preview_table(preview_labels(args.config, args.overrides + args.eps[count:], eps=radii, output=args.output)))


def train(args: Namespace) -> None:
    from reidkit.reports.tables import health_text, labels_table, results_table

    results = reidkit.train(args.config, args.overrides, output=args.output, resume=args.resume)
    parts = labels_table(results["labels"]), results_table(results), health_text(results["health"])
    print(*parts, f"The run is in {results['run']}", sep="\n\n")


def evaluate(args: Namespace) -> None:
    from reidkit.reports.tables import results_table
    from reidkit.runs import evaluate_run

    results = evaluate_run(args.folder, args.overrides)
    print(json.dumps(results, indent=2) if args.json else results_table(results))


def report(args: Namespace) -> None:
    from reidkit.runs.reporting import report

    print(report(args.folder, args.overrides, output=args.output, pictures=not args.no_pictures))


def export(args: Namespace) -> None:
    from reidkit.export import export_onnx

    if args.int8:
        from reidkit.runs.exporting import export_int8

        agreement = export_int8(args.run, args.output, args.overrides)
        print(f"Wrote {args.output}. Its retrieval in int8 agrees with the original's to {agreement:.3f}.")
        return
    if args.overrides:
        raise UsageError(f"Only --int8 reads images, so {args.overrides[0]} would have no effect.")
    distance = export_onnx(args.run, args.output)
    print(f"Wrote {args.output}. Its unit vectors in onnxruntime are within {distance:.1e} of torch's.")


def convert(args: Namespace) -> None:
    from reidkit.models.converters import Settings
    from reidkit.runs import converting

    given = Settings(args.size and tuple(args.size), args.last_stride, args.pooling, args.mirror)
    result = converting.convert(args.checkpoint, args.output, given)
    used, (height, width) = result.settings, result.preprocessing.size
    print(
        f"Wrote {args.output}, a {result.backbone['name']} from the code of {result.project.name}.",
        "A checkpoint does not record these settings. If its training changed one, convert it again with that option:",
        f"  --size {height} {width} --last-stride {used.last_stride} --pooling {used.pooling} "
        f"--{'' if used.mirror else 'no-'}mirror",
        sep="\n",
    )


def reproduce(args: Namespace) -> None:
    from reidkit import runs
    from reidkit.reports.tables import comparison_table

    roots = {name: folder for name, _, folder in (word.partition("=") for word in args.root)}
    if not all(roots.values()):
        raise UsageError("--root takes NAME=DIR, as in --root sysu=data/SYSU-MM01.")
    choices = {"rows": args.row, "seeds": args.seed, "trials": args.trial}
    summary = runs.reproduce(args.table, args.overrides, roots=roots, output=args.output, **choices)
    print(comparison_table(summary, args.format))


def figures(args: Namespace) -> None:
    from reidkit.runs.figures import draw

    print(*draw(args.folders, args.output), sep="\n")


def doctor(args: Namespace) -> None:
    from reidkit.runs.doctor import describe_machine, describe_recipes, try_training
    from reidkit.utils.device import Runtime

    if args.memory is not None and not 0 < args.memory < math.inf:
        raise UsageError(f"--memory takes a positive number of GB, not {args.memory}.")
    runtime, registry = Runtime.select(args.device, args.precision), Registry.discover()
    # Each part is printed as it comes, so that a crash leaves the rest for the report.
    print(describe_machine(runtime, registry), end="\n\n", flush=True)
    print(describe_recipes(runtime, registry, args.memory), end="\n\n", flush=True)
    compiled = runtime.device.type == "cuda" if args.compile is None else args.compile
    findings, passed = try_training(runtime, registry, compiled=compiled)
    print(findings)
    if not passed:
        raise UsageError("A fast path failed its check. Runs go on without it, more slowly. Please report this output.")


def plugins(args: Namespace) -> None:
    from reidkit.config.listing import plugins_table

    print(plugins_table(Registry.discover(), [args.kind] if args.kind else KINDS))


def new_plugin(args: Namespace) -> None:
    from reidkit import scaffold

    folder = scaffold.new_plugin(args.name, args.kind, args.output)
    print(f"The package is in {folder}. Its README.md says how to install, test and use it.")
