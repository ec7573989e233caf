"""The version of each kind of stored file, and the steps that bring an older file up to it.

To change what a file holds, append a step to its kind at the end of this module. That raises its version.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Generic, TypeVar

from reidkit.errors import UsageError
from reidkit.utils.catalogue import add_details_and_erasure

Contents = TypeVar("Contents")
Fields = dict[str, Any]


@dataclass(frozen=True)
class Format(Generic[Contents]):
    kind: str
    steps: Sequence[Callable[[Contents], object]] = ()
    """The first changes version 1 into version 2, in place, and so on."""

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def stamp(self, fields: Mapping[str, Any]) -> Fields:
        return {"format": self.version, **{key: value for key, value in fields.items() if key != "format"}}

    def check(self, number: object, where: Path | str) -> int:
        """The stored version, if this release can read it."""
        text = str(number)
        if not (text.isdecimal() and len(text) < 10 and int(text) >= 1):
            raise UsageError(f"{where} is damaged: '{text:.40}' is not a format number.")
        if int(text) > self.version:
            raise UsageError(
                f"{where} has format {text}, and this reidkit reads {self.kind} files up to format {self.version}. "
                "Upgrade reidkit."
            )
        return int(text)

    def migrate(self, contents: Contents, number: object, where: Path | str) -> None:
        for step in self.steps[self.check(number, where) - 1 :]:
            step(contents)


def upgraded(fields: Fields, kind: Format[Fields], where: Path | str) -> Fields:
    """Stored fields as this release would have written them."""
    kind.migrate(fields, fields.get("format", 1), where)
    return kind.stamp(fields)


@dataclass(frozen=True)
class AddedKeys:
    """A step for run configs. A resumed run keeps these values, even under a recipe that now gives others."""

    earlier: Mapping[str, Any]
    """For each new dotted key, the value that behaves as the releases without it did."""
    beside: str | None = None
    """Only sections that have this key gain the new one."""

    def __call__(self, config: Fields) -> None:
        for key, value in self.earlier.items():
            section: Any = config
            *parents, name = key.split(".")
            for parent in parents:
                section = section.get(parent) if isinstance(section, dict) else None
            if isinstance(section, dict) and (self.beside is None or self.beside in section):
                section.setdefault(name, value)


_add_test_interpolation = AddedKeys(
    {"labeler.test_interpolation": None, "method.test_interpolation": None}, beside="interpolation"
)


def _add_people_and_code(inputs: Fields) -> None:
    inputs.update(people=None, code={})


def _add_health_and_notes(results: Fields) -> None:
    results.update(health=None, notes={})


_HEAD = {"layers": [], "stripes": 1, "columns": 1, "tokens": "patches", "centring": False, "projection": 0}
_OPTIMIZER = {"name": "adam", "layer_decay": 1.0, "schedule": {"name": "step"}, "decay_norms_and_biases": True}
_OPTIMIZER |= {"frozen_layers": 0, "frozen_batch_norm": False, "clip_norm": None}
_add_heads_and_optimizers = AddedKeys(
    {"model.backbone_defaults": False}
    | {f"model.{key}": None for key in _HEAD}
    | {f"{stage}.model.{key}": value for stage in ("labeler", "method") for key, value in _HEAD.items()}
    | {
        f"{stage}.optimizer.{key}": value
        for stage in ("labeler", "labeler.pretraining", "method")
        for key, value in _OPTIMIZER.items()
    }
)
_add_second_look = AddedKeys(
    {"model.second_look": None, "labeler.model.second_look": 0.0, "method.model.second_look": 0.0}
)
_add_memory = AddedKeys({"memory": None})


def _keep_input_size(model: Fields) -> None:
    """A timm model was built for its own input size alone, unless its arguments said otherwise."""
    with suppress(KeyError, TypeError, AttributeError):  # Opening the model reports any damage.
        if model["backbone"]["name"] == "timm":
            options = model["backbone"]["options"]
            options["arguments"] = {"dynamic_img_size": False, "dynamic_img_pad": False} | (options["arguments"] or {})


def _add_link(row: Fields) -> None:
    row.setdefault("link", "")


CONFIG: Format[Fields] = Format(
    "run config", [_add_test_interpolation, _add_heads_and_optimizers, _add_second_look, _add_memory]
)
INPUTS: Format[Fields] = Format("inputs", [_add_people_and_code])
RESULTS: Format[Fields] = Format("results", [_add_health_and_notes])
LOG: Format[Fields] = Format("log")
TABLE: Format[Fields] = Format("table")
MODEL: Format[Fields] = Format("model", [_keep_input_size])
CLIP: Format[Fields] = Format("clip")
CHECKPOINT: Format[Fields] = Format("checkpoint")
LABELS: Format[Fields] = Format("label", [_add_link])
"""A step takes one row's cells."""
INDEX: Format[Connection] = Format("index", [add_details_and_erasure])
"""A step takes the catalogue, inside a transaction."""

# reidkit writes these, and other programs read them.
VECTORS: Format[Fields] = Format("vector")
ONNX: Format[Fields] = Format("ONNX")
PAGE: Format[Fields] = Format("page")
