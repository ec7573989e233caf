"""Running a table of configs, as a paper's table is made."""

import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from yacs.config import CfgNode

from reidkit.config import Experiment, load_experiment, read_layers, read_overrides
from reidkit.config.layers import MAX_BYTES, locate, parse
from reidkit.config.resuming import as_begun
from reidkit.config.schema import last_name
from reidkit.errors import UsageError, suggest
from reidkit.registry import Registry
from reidkit.runs.folder import RunFolder
from reidkit.runs.pipeline import train
from reidkit.utils import formats
from reidkit.utils.files import read_text, write_json

logger = logging.getLogger(__name__)

SUMMARY_FILE = "table.json"
MAX_GRID = 1000


class Row(pydantic.BaseModel, extra="forbid"):
    name: str = ""
    config: str | None = None
    overrides: list[str] = []
    published: dict[str, list[float | None]] = {}
    """For each mode, one percentage for each of the table's metrics."""
    sweep: tuple[str, float] | None = None
    """The curve that the row belongs to, and its place along it."""
    grid: dict[str, Annotated[list[str | list[str] | None], pydantic.Field(min_length=1)]] = {}
    """Config keys and their values. The row stands for one row for each combination."""

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> "Row":
        if not (self.name or self.grid):
            raise ValueError("a row needs a name or a grid")
        if self.grid and (self.published or self.sweep):
            raise ValueError("a grid stands for several rows, so it takes neither published nor sweep")
        if math.prod(map(len, self.grid.values())) > MAX_GRID:
            raise ValueError(f"a grid may have at most {MAX_GRID:,} combinations")
        return self

    def expanded(self) -> Iterator["Row"]:
        """The rows of the grid, named as in `alpha 0.1`. If the last key's values are numbers, they form a sweep."""
        if not self.grid:
            yield self
            return
        keys = [key.removesuffix(".name").rpartition(".")[2] for key in self.grid]
        for values in product(*(map(_as_word, each) for each in self.grid.values())):
            words = [f"{key}={value}" for key, value in zip(self.grid, values, strict=True)]
            labels = [f"{key} {value}" for key, value in zip(keys, values, strict=True)]
            curve = ", ".join(filter(None, [self.name, *labels[:-1], keys[-1]]))
            sweep = (curve, float(values[-1])) if re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d+)?", values[-1]) else None
            yield Row(name=f"{curve} {values[-1]}", config=self.config, overrides=self.overrides + words, sweep=sweep)


class Table(pydantic.BaseModel, extra="forbid"):
    title: str
    config: str
    overrides: list[str] = []
    modes: list[str] = pydantic.Field(min_length=1)
    metrics: list[Literal["rank1", "rank5", "rank10", "rank20", "mAP", "mINP"]] = ["rank1", "mAP"]
    seeds: list[int] = pydantic.Field([0], min_length=1)
    trials: list[int] = []
    rows: list[Row] = pydantic.Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> "Table":
        self.rows = [each for row in self.rows for each in row.expanded()]
        if len({_slug(row.name) for row in self.rows}) < len(self.rows):
            raise ValueError("the rows' names must differ in their letters or digits")
        for row in self.rows:
            if any(mode not in self.modes or len(each) != len(self.metrics) for mode, each in row.published.items()):
                raise ValueError(f"'{row.name}' must publish one figure for each metric, under the table's modes")
        return self


class Job(NamedTuple):
    row: Row
    config: Path
    overrides: list[str]
    folder: RunFolder
    settings: CfgNode
    labeling_key: str
    code: Mapping[str, str]


def read_table(path: Path) -> Table:
    try:
        return Table.model_validate(parse(read_text(path, limit=MAX_BYTES), str(path)))
    except pydantic.ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc'])) or 'the table'}: {each['msg']}" for each in error.errors())
        raise UsageError(f"{path} is not a valid table. {'; '.join(problems)}.") from None


def reproduce(
    table: str | Path,
    overrides: Sequence[str] = (),
    *,
    roots: Mapping[str, str | Path] = {},
    output: str | Path | None = None,
    rows: Sequence[str] = (),
    seeds: Sequence[int] = (),
    trials: Sequence[int] = (),
    registry: Registry | None = None,
) -> dict[str, Any]:
    """Do what `reidkit reproduce` does, and return the contents of table.json. Finished runs are not repeated."""
    path, registry = locate(table), registry or Registry.discover()
    spec = read_table(path)
    names = [row.name for row in spec.rows]
    for name in set(rows) - set(names):
        raise UsageError(f"{path} has no row '{name}'. {suggest(name, names)}")
    spec.rows = [row for row in spec.rows if not rows or row.name in rows]
    spec.seeds, spec.trials = list(seeds or spec.seeds), list(trials or spec.trials)
    folder = Path(output or Path("runs", f"{path.parents[path.parent.name == 'tables'].name}-{path.stem}"))
    # Every row is checked before the first one trains.
    jobs = list(plan_jobs(spec, path, overrides, roots, folder, registry))
    for job in jobs:
        job.folder.check(job.settings, resume=True)
        job.folder.check_code(job.code)

    labeled: dict[str, Path] = {}
    runs: dict[str, list[dict[str, Any]]] = {row.name: [] for row in spec.rows}
    for number, job in enumerate(jobs, start=1):
        logger.info("Run %d of %d: %s", number, len(jobs), job.folder.path)
        if not job.folder.finished_as(job.settings):
            where: dict[str, Any] = {"output": job.folder.path, "resume": job.folder.config.exists()}
            train(job.config, job.overrides, **where, registry=registry, labeled_by=labeled.get(job.labeling_key))
        labeled.setdefault(job.labeling_key, job.folder.path)
        runs[job.row.name].append(_summarise(job.folder, spec.modes))
    summary = {
        "format": formats.TABLE.version,
        **spec.model_dump(include={"title", "modes", "metrics"}),
        "overrides": list(overrides),
        "rows": [
            {
                "name": row.name,
                "sweep": row.sweep,
                "published": {mode: dict(zip(spec.metrics, each, strict=True)) for mode, each in row.published.items()},
                "runs": runs[row.name],
            }
            for row in spec.rows
        ],
    }
    write_json(folder / SUMMARY_FILE, summary, formats.TABLE)
    return summary


def plan_jobs(
    table: Table,
    path: Path,
    overrides: Sequence[str],
    roots: Mapping[str, str | Path],
    folder: Path,
    registry: Registry,
) -> Iterator[Job]:
    if "seed" in read_overrides(overrides).value:
        raise UsageError("A table's seeds are chosen with --seed.")
    for row in table.rows:
        config = locate(row.config or table.config, path.parent)
        layers, words = read_layers(config), [*table.overrides, *row.overrides, *overrides]
        for section in ("data", "source"):
            if (name := last_name([*layers, read_overrides(words)], section)) in roots:
                words.insert(0, f"{section}.root={roots[str(name)]}")
        for seed, trial in product(dict.fromkeys(table.seeds), dict.fromkeys(table.trials) or [None]):
            own = [*words, f"seed={seed}", *([] if trial is None else [f"data.trial={trial}"])]
            try:
                experiment = load_experiment(config, own, registry)
            except UsageError as error:
                hint = (
                    " Or give each data set's folder with --root NAME=DIR." if "root is required" in str(error) else ""
                )
                raise UsageError(f"Row '{row.name}': {error}{hint}") from None
            name = f"seed-{seed}" if trial is None else f"seed-{seed}-trial-{trial}"
            run = RunFolder(folder / _slug(row.name) / name)
            experiment, code = as_begun(experiment, run.begun(), registry), registry.outside_code(experiment.factories)
            yield Job(row, config, own, run, experiment.config, _labeling_key(experiment), code)


def _labeling_key(experiment: Experiment) -> str:
    """Equal for runs whose labeling stages are the same computation."""
    config = experiment.config
    settings = [config[key] for key in ("data", "source", "model", "labeler", "seed", "precision")]
    return json.dumps([settings, experiment.method.modalities, repr(type(experiment.labeler_procedure))])


def _summarise(folder: RunFolder, modes: Sequence[str]) -> dict[str, Any]:
    results = folder.read_results()
    scores = {entry["mode"]: entry for entry in results["results"]}
    for mode in set(modes) - set(scores):
        raise UsageError(f"{folder.path} has no result for the table's mode '{mode}'. {suggest(mode, scores)}")
    kept = {key: results[key] for key in ("labels", "training_seconds")}
    return {"run": str(folder.path), "scores": {mode: scores[mode] for mode in modes}, **kept}


def _as_word(value: str | list[str] | None) -> str:
    return f"[{','.join(value)}]" if isinstance(value, list) else "null" if value is None else value


def _slug(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower()).strip("-") or "row"
