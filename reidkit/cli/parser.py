"""The commands' arguments."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import reidkit
from reidkit.cli import commands, cropping, reviewing, searching
from reidkit.registry import KINDS

Parser = argparse.ArgumentParser
CONFIG = "a YAML file, or a recipe such as projects/custom/folder.yaml"
RUN = "a run folder, or its model.safetensors"
SCORING_KEYS = "data.*, evaluation.*, device or precision"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("reidkit", description=reidkit.__doc__)
    parser.add_argument("--version", action="version", version=f"reidkit {reidkit.__version__}")
    group = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_add_data, _add_training, _add_inference, _add_papers, _add_plugins, _add_doctor):
        add(group)
    # Overrides and images may stand on both sides of an option, and argparse takes only the first stretch.
    args, rest = parser.parse_known_args(arguments)
    words = getattr(args, "overrides", getattr(args, "images", None))
    if any(word.startswith("--") for word in rest) or (rest and words is None):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if words is not None:
        words += rest
    return args


def _add_data(group: Any) -> None:
    cropping.add_crop(group)
    data = group.add_parser("data", help="check a data set, or draw the toy set")
    inner = data.add_subparsers(metavar="COMMAND", required=True)
    check = _command(inner, "check", commands.check, "count the images, and find unreadable and duplicate ones")
    check.add_argument("--config", metavar="FILE", required=True, help=CONFIG)
    check.add_argument("--json", action="store_true", help="print every finding as JSON")
    _overrides(check)

    toy = _command(inner, "toy", commands.toy, "draw the toy set")
    toy.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    toy.add_argument("--scale", choices=("tiny", "small", "full"), default="small", help="full is SYSU-MM01's size")
    toy.add_argument("--seed", type=int, default=0, help="another seed draws other people")

    cache = _command(group, "cache", commands.cache, "list the decoded images that are kept on disk, and prune them")
    cache.add_argument("--clear", action="store_true", help="remove them all")

    label = _command(group, "label", commands.label, "preview the clusters at several eps, with no training")
    label.add_argument("--config", metavar="FILE", required=True, help=CONFIG)
    label.add_argument("--eps", action="extend", nargs="+", default=[], metavar="EPS", help="such as 0.4,0.5,0.6")
    label.add_argument("--output", metavar="DIR", help="a new folder (default: runs/PROJECT-RECIPE-labels)")
    _overrides(label)


def _add_training(group: Any) -> None:
    train = _command(group, "train", commands.train, "label, train and evaluate, into a run folder")
    train.add_argument("--config", metavar="FILE", help=CONFIG)
    train.add_argument("--output", metavar="RUN", help="the run folder (default: runs/PROJECT-RECIPE)")
    train.add_argument("--resume", action="store_true", help="continue the run from its last finished epoch")
    _overrides(train)

    evaluate = _command(group, "evaluate", commands.evaluate, "score a finished run again, or a model file")
    evaluate.add_argument("folder", metavar="RUN", help="a run folder, or a model file with data.name and data.root")
    evaluate.add_argument("--json", action="store_true", help="print JSON in place of the table")
    _overrides(evaluate, SCORING_KEYS)

    report = _command(group, "report", commands.report, "write a run's page of results, curves and pictures")
    report.add_argument("folder", metavar="RUN")
    report.add_argument("--output", metavar="FILE.html", help="default: RUN/report.html")
    report.add_argument("--no-pictures", action="store_true", help="leave out every image of a person")
    _overrides(report, SCORING_KEYS)

    reviewing.add_arguments(_command(group, "review", reviewing.review, "answer pairs, to measure and improve a run"))


def _add_inference(group: Any) -> None:
    searching.add_commands(partial(_command, group))

    export = _command(group, "export", commands.export, "write the model as ONNX, and check it against torch")
    export.add_argument("run", metavar="RUN", help=RUN)
    export.add_argument("--output", metavar="FILE.onnx", required=True)
    export.add_argument("--int8", action="store_true", help="quantise the backbone, calibrated on the run's images")
    _overrides(export, "data.*, to calibrate --int8 on other images")


def _add_papers(group: Any) -> None:
    table = _command(group, "reproduce", commands.reproduce, "run a table of configs, beside its published figures")
    table.add_argument("table", metavar="TABLE.yaml", help="such as projects/asm/tables/ablation.yaml")
    table.add_argument("--root", action="append", default=[], metavar="NAME=DIR", help="a data set's folder")
    table.add_argument("--output", metavar="DIR", help="where the runs go (default: runs/PROJECT-TABLE)")
    table.add_argument("--row", action="append", default=[], metavar="NAME", help="run only this row")
    table.add_argument("--seed", action="append", default=[], type=int, help="in place of the table's seeds")
    table.add_argument("--trial", action="append", default=[], type=int, help="in place of the table's trials")
    table.add_argument("--format", choices=("text", "markdown", "latex"), default="text")
    _overrides(table, "config overrides for every row")

    convert = _command(group, "convert", commands.convert, "turn a checkpoint of other ReID code into a model file")
    convert.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="of torchreid, FastReID, AGW and others")
    convert.add_argument("--output", type=Path, metavar="FILE.safetensors", required=True)
    convert.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="of its test images")
    convert.add_argument("--last-stride", type=int, choices=(1, 2), help="of the ResNet's last stage")
    convert.add_argument("--pooling", choices=("average", "max", "gem", "learned_gem"))
    convert.add_argument("--mirror", action=argparse.BooleanOptionalAction, help="average each image with its flip")

    figures = _command(group, "figures", commands.figures, "draw the papers' figures from runs, or from a table")
    figures.add_argument("folders", nargs="+", type=Path, metavar="RUN", help="later runs are overlaid on the curves")
    figures.add_argument("--output", type=Path, metavar="DIR", help="default: RUN/figures")


def _add_plugins(group: Any) -> None:
    plugins = _command(group, "plugins", commands.plugins, "list the components and their options")
    plugins.add_argument("kind", nargs="?", choices=KINDS, help="list only this kind")

    new = _command(group, "new-plugin", commands.new_plugin, "write an installable plugin package, with tests")
    new.add_argument("name", metavar="NAME")
    new.add_argument("--kind", choices=("labeler", "assigner", "loss", "method"), default="labeler")
    new.add_argument("--output", type=Path, metavar="DIR", help="a new folder (default: NAME)")


def _add_doctor(group: Any) -> None:
    doctor = _command(group, "doctor", commands.doctor, "check this installation, and say which recipes fit its GPU")
    doctor.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    doctor.add_argument("--precision", default="auto", help="auto, bf16, fp16 or fp32")
    doctor.add_argument("--memory", type=float, metavar="GB", help="count for another GPU's free memory")
    doctor.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU; it takes a minute")


def _command(group: Any, name: str, command: Callable[[argparse.Namespace], None], purpose: str) -> Parser:
    parser = group.add_parser(name, help=purpose, description=purpose)
    parser.set_defaults(command=command, plugin=[])
    if command not in (commands.toy, commands.cache, commands.convert, commands.new_plugin):
        parser.add_argument("--plugin", action="append", metavar="FILE.py", help="a file that registers components")
    return parser


def _overrides(parser: Parser, purpose: str = "config overrides; the last one wins") -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=purpose)
