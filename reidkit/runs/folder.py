"""The run folder."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from yacs.config import CfgNode

from reidkit.errors import UsageError
from reidkit.files import check_format, read_text, replacing, write_text
from reidkit.inference import MODEL_FILE

FREE_ON_RESUME = (
    "device",
    "data.root",
    "data.manifest",
    "source.root",
    "train.epochs",
    "train.evaluate_every",
    "train.compile",
    "train.cuda_graph",
    "train.report",
    "train.tensorboard",
    "evaluation.",
)
"""Keys that do not change what the finished epochs mean. The checkpoints guard the data itself."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.results = path / "results.json"
        self.labels = path / "labels.csv"
        self.model = path / MODEL_FILE
        self.report = path / "report.html"
        self.board = path / "tensorboard"
        self.checkpoints = path / "checkpoints"

    @classmethod
    def default(cls, config: Path, resume: bool) -> "RunFolder":
        """runs/PROJECT-RECIPE, numbered from the second run on. Resuming takes the latest, or the config's own."""
        if resume and cls(config.parent).checkpoints.is_dir() and cls(config.parent).config == config:
            return cls(config.parent)
        latest = None
        for folder in map(cls, default_folders(config)):
            if not folder.path.exists():
                return latest if resume and latest else folder
            latest = folder
        raise AssertionError

    @classmethod
    def existing(cls, run: str | Path) -> "RunFolder":
        folder = cls(Path(run))
        if not folder.config.is_file():
            raise UsageError(f"{run} is not a run folder: it has no {folder.config.name}.")
        return folder

    def check(self, config: CfgNode, resume: bool) -> None:
        """Refuse to overwrite anything, or to continue a run under other settings."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. --output names a folder.")
        if not self.config.exists():
            if any(not path.name.startswith(".") for path in self.path.glob("*")):
                raise UsageError(f"{self.path} is not empty, and holds no run. Choose another --output.")
        elif not resume:
            raise UsageError(f"{self.path} already holds a run. Continue it with --resume, or choose another --output.")
        else:
            try:
                old, new = _flatten(yaml.safe_load(read_text(self.config))), _flatten(_plain(config))
            except (yaml.YAMLError, AttributeError):
                raise UsageError(f"{self.config} is damaged, so the run cannot resume.") from None
            changes = [
                f"{key} was {old[key]} and is now {new[key]}"
                for key in new
                if key in old and old[key] != new[key] and not key.startswith(FREE_ON_RESUME)
            ]
            if changes:
                raise UsageError(f"{self.path} cannot resume under other settings: {'; '.join(changes)}.")

    @contextmanager
    def claimed(self, config: CfgNode, resume: bool) -> Iterator[None]:
        """Hold the folder against other processes."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UsageError(f"Another process is training in {self.path}.") from None
        with lock:
            self.check(config, resume)
            for partial in self.path.glob("**/.*.partial"):
                partial.unlink()
            if not self.config.exists():
                self.write_config(config)
            yield

    def finished_as(self, config: CfgNode) -> bool:
        return self.results.exists() and yaml.safe_load(read_text(self.config)) == _plain(config)

    def read_results(self) -> dict[str, Any]:
        results = json.loads(read_text(self.results))
        check_format(results["format"], self.results)
        return results

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in read_text(self.metrics).splitlines()]

    def copy_labeling(self, other: "RunFolder") -> None:
        for checkpoint in other.checkpoints.glob("labeler*.safetensors"):
            if not (self.checkpoints / checkpoint.name).exists():
                with replacing(self.checkpoints / checkpoint.name) as scratch:
                    shutil.copyfile(checkpoint, scratch)

    def write_config(self, config: CfgNode) -> None:
        write_text(self.config, config.dump(sort_keys=False, allow_unicode=True, default_flow_style=None, width=120))

    def write_results(self, results: Mapping[str, Any]) -> None:
        write_text(self.results, json.dumps(results, indent=2) + "\n")


def default_folders(config: str | Path, ending: str = "") -> Iterator[Path]:
    name = f"{Path(config).parent.name}-{Path(config).stem}{ending}".lstrip(".-")
    return (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))


def _plain(config: CfgNode) -> Any:
    return yaml.safe_load(config.dump())


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
