"""The command line. Each command imports what it needs, so that --help does not wait for torch."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import reidkit
from reidkit.errors import UsageError
from reidkit.registry import KINDS, Registry


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    # Overrides may stand on both sides of an option, and argparse takes only the first stretch.
    args, rest = parser.parse_known_args(arguments)
    if any(word.startswith("--") for word in rest) or (rest and "overrides" not in args):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides += rest
    handler = _ConsoleHandler()
    logging.getLogger().addHandler(handler)
    logging.getLogger("reidkit").setLevel(logging.INFO)
    try:
        args.run(args)
    except (UsageError, OSError) as error:
        print(f"reidkit: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        advice = " Add --resume to continue from the last finished epoch." if args.run is _train else ""
        print(f"reidkit: interrupted.{advice}", file=sys.stderr)
        return 130
    finally:
        logging.getLogger().removeHandler(handler)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("reidkit", description=reidkit.__doc__)
    parser.add_argument("--version", action="version", version=f"reidkit {reidkit.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    train = commands.add_parser("train", help="label, train and evaluate, into a run folder")
    train.add_argument("--config", metavar="FILE", help="a YAML file, or a recipe such as projects/otla/sysu.yaml")
    train.add_argument("--output", metavar="RUN", help="the run folder (default: runs/PROJECT-RECIPE)")
    train.add_argument("--resume", action="store_true", help="continue the run from its last finished epoch")
    train.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides; the last one wins")
    train.set_defaults(run=_train)

    evaluate = commands.add_parser("evaluate", help="score a finished run again")
    evaluate.add_argument("folder", metavar="RUN")
    evaluate.add_argument("--json", action="store_true", help="print JSON in place of the table")
    evaluate.add_argument("overrides", nargs="*", metavar="key=value", help="data.*, evaluation.*, device or precision")
    evaluate.set_defaults(run=_evaluate)

    reproduce = commands.add_parser("reproduce", help="run a table of configs, and compare with its published figures")
    reproduce.add_argument("table", metavar="TABLE.yaml", help="such as projects/asm/tables/ablation.yaml")
    reproduce.add_argument("--root", action="append", default=[], metavar="NAME=DIR", help="a data set's folder")
    reproduce.add_argument("--output", metavar="DIR", help="where the runs go (default: runs/PROJECT-TABLE)")
    reproduce.add_argument("--row", action="append", default=[], metavar="NAME", help="run only this row")
    reproduce.add_argument("--seed", action="append", default=[], type=int, help="in place of the table's seeds")
    reproduce.add_argument("--trial", action="append", default=[], type=int, help="in place of the table's trials")
    reproduce.add_argument("--format", choices=("text", "markdown", "latex"), default="text")
    reproduce.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides for every row")
    reproduce.set_defaults(run=_reproduce)

    figures = commands.add_parser("figures", help="draw the papers' figures from runs, or from a reproduced table")
    figures.add_argument("folders", nargs="+", type=Path, metavar="RUN", help="later runs are overlaid on the curves")
    figures.add_argument("--output", type=Path, metavar="DIR", help="default: RUN/figures")
    figures.set_defaults(run=_figures)

    plugins = commands.add_parser("plugins", help="list the components and their options")
    plugins.add_argument("kind", nargs="?", choices=KINDS, help="list only this kind")
    plugins.set_defaults(run=_plugins)

    data = commands.add_parser("data", help="work with data sets")
    toy = data.add_subparsers(metavar="COMMAND", required=True).add_parser("toy", help="draw the toy set")
    toy.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    toy.add_argument("--scale", choices=("tiny", "small", "full"), default="small", help="full is SYSU-MM01's size")
    toy.add_argument("--seed", type=int, default=0, help="another seed draws other people")
    toy.set_defaults(run=_toy)
    return parser


def _train(args: argparse.Namespace) -> None:
    from reidkit.runs import train
    from reidkit.tables import labels_table, results_table

    results = train(args.config, args.overrides, output=args.output, resume=args.resume)
    print(labels_table(results["labels"]), results_table(results), f"The run is in {results['run']}", sep="\n\n")


def _evaluate(args: argparse.Namespace) -> None:
    from reidkit.runs import evaluate_run
    from reidkit.tables import results_table

    results = evaluate_run(args.folder, args.overrides)
    print(json.dumps(results, indent=2) if args.json else results_table(results))


def _reproduce(args: argparse.Namespace) -> None:
    from reidkit.runs import reproduce
    from reidkit.tables import comparison_table

    roots = {name: folder for name, _, folder in (word.partition("=") for word in args.root)}
    if not all(roots.values()):
        raise UsageError("--root takes NAME=DIR, as in --root sysu=data/SYSU-MM01.")
    choices = {"rows": args.row, "seeds": args.seed, "trials": args.trial}
    print(
        comparison_table(reproduce(args.table, args.overrides, roots=roots, output=args.output, **choices), args.format)
    )


def _figures(args: argparse.Namespace) -> None:
    from reidkit.figures import draw

    print(*draw(args.folders, args.output), sep="\n")


def _plugins(args: argparse.Namespace) -> None:
    from reidkit.tables import plugins_table

    print(plugins_table(Registry.discover(), [args.kind] if args.kind else KINDS))


def _toy(args: argparse.Namespace) -> None:
    from reidkit.data.toy import write_toy

    write_toy(args.folder, args.scale, args.seed)
    print(f"The {args.scale} toy set is in {args.folder}, in SYSU-MM01's layout.")


class _ConsoleHandler(logging.Handler):
    """Prints above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        from reidkit.progress import console

        if record.levelno >= logging.WARNING:
            console().print(f"warning: {record.getMessage()}", style="yellow")
        elif record.name.startswith("reidkit"):
            console().print(record.getMessage())
