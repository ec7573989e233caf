"""The run folder."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from reidkit.config.layers import MAX_BYTES, flatten, parse
from reidkit.config.resuming import Begun
from reidkit.errors import UsageError
from reidkit.inference import MODEL_FILE
from reidkit.runs.inputs import Inputs
from reidkit.utils import formats
from reidkit.utils.files import (
    file_digest,
    held,
    parse_stored,
    read_json,
    read_text,
    remove_partial,
    replacing,
    write_json,
    write_text,
)

logger = logging.getLogger(__name__)

FREE_ON_RESUME = (
    "device",
    "memory",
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
METHOD_KEYS = ("assigner.", "method.", "train.")
"""Those that the labeling stage does not read, but for `method.name`, which chooses how a labeler is trained."""
RESULT_KEYS = ("results", "untrained", "labels", "setting", "data", "seed", "training_seconds", "plugins", "versions")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.inputs = path / "inputs.json"
        self.metrics = path / "metrics.jsonl"
        self.results = path / "results.json"
        self.labels = path / "labels.csv"
        self.model = path / MODEL_FILE
        self.report = path / "report.html"
        self.review = path / "review.html"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"

    @classmethod
    def default(cls, config: Path, resume: bool) -> "RunFolder":
        """runs/PROJECT-RECIPE, numbered from the second run on. Resuming takes the latest, or the config's own."""
        if (
            resume
            and (cls(config.parent).checkpoints.is_dir() or cls(config.parent).inputs.exists())
            and cls(config.parent).config == config
        ):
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

    def has_progress(self) -> bool:
        """False for a run that stopped before its first checkpoint, which may start again under any settings."""
        stored = [
            *self.checkpoints.glob("*.safetensors"),
            *filter(Path.exists, (self.model, self.metrics, self.labels)),
        ]
        return bool(stored) or (self.config.exists() and not self.inputs.exists())

    def method_began(self) -> bool:
        """False while the labeling stage's checkpoints are all that the run has stored."""
        labeling = [path.name.startswith("labeler") for path in self.checkpoints.glob("*.safetensors")]
        return not (labeling and all(labeling)) or self.model.exists() or self.labels.exists()

    def begun(self) -> Begun | None:
        """What a run with progress was trained under."""
        if not (self.config.exists() and self.has_progress()):
            return None
        # Only 0.1.0 wrote no inputs.json.
        return Begun(self._stored_config(), self.inputs.exists(), self.method_began())

    def check(self, config: CfgNode, resume: bool) -> None:
        """Refuse to overwrite anything, or to continue a run under other settings."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. --output names a folder.")
        if not self.config.exists():
            if any(not path.name.startswith(".") and path != self.inputs for path in self.path.glob("*")):
                raise UsageError(f"{self.path} is not empty, and holds no run. Choose another --output.")
        elif self.has_progress():
            if not resume:
                raise UsageError(
                    f"{self.path} already holds a run. Continue it with --resume, or choose another --output."
                )
            old, new = flatten(self._stored_config()), flatten(_plain(config))
            free = FREE_ON_RESUME + (() if self.method_began() else METHOD_KEYS)
            changes = [
                f"{key} was {old[key]} and is now {new[key]}"
                for key in new
                if key in old and old[key] != new[key] and (key == "method.name" or not key.startswith(free))
            ]
            if changes:
                raise UsageError(f"{self.path} cannot resume under other settings: {'; '.join(changes)}.")

    @contextmanager
    def claimed(self, config: CfgNode, inputs: Inputs, resume: bool) -> Iterator[None]:
        """Hold the folder against other processes."""
        self.path.mkdir(parents=True, exist_ok=True)
        with held(self.path, f"Another process is training in {self.path}."):
            self.check(config, resume)
            remove_partial(self.path)
            remove_partial(self.checkpoints)
            if not self.has_progress():
                stored = {"listing": inputs.listing, "people": inputs.people, "code": inputs.code}
                write_json(self.inputs, stored, formats.INPUTS)
                self.write_config(config)
            elif self.inputs.exists():
                self._continue(config, inputs)
            elif not self.method_began():
                self.write_config(config)
            yield

    def _continue(self, config: CfgNode, inputs: Inputs) -> None:
        """Refuse changed data. A method that has not begun takes its present settings and files as its own."""
        stored, began = self.read_inputs(), self.method_began()
        listing, free = stored["listing"], () if began else tuple(f"the file of {key}" for key in METHOD_KEYS)
        listing = {name: line for name, line in listing.items() if not name.startswith(free)}
        listing |= {name: line for name, line in inputs.listing.items() if name.startswith(free)}
        if changes := inputs.changes_from(listing):
            raise UsageError(f"The data set has changed since {self.path} began, so it cannot resume: {changes}.")
        if not began:
            write_json(self.inputs, stored | {"listing": listing}, formats.INPUTS)
            self.write_config(config)

    def check_code(self, code: Mapping[str, str]) -> None:
        """Refuse to pass off what an earlier version of a plugin trained as this one's work."""
        before = self.read_inputs()["code"] if self.inputs.exists() and self.has_progress() else {}
        if changed := [name for name, digest in code.items() if before.get(name, digest) != digest]:
            raise UsageError(
                f"The code of the {min(changed)} has changed since {self.path} began. To train it again, move that "
                "folder away or choose another --output."
            )

    def read_inputs(self) -> dict[str, Any]:
        return read_json(self.inputs, formats.INPUTS)

    def finished_as(self, config: CfgNode) -> bool:
        return self.results.exists() and self._stored_config() == _plain(config)

    def read_results(self) -> dict[str, Any]:
        results = read_json(self.results, formats.RESULTS)
        if missing := [key for key in RESULT_KEYS if key not in results]:
            raise UsageError(f"{self.results} lacks '{missing[0]}'. Delete it, and --resume writes it again.")
        return results

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = read_text(self.metrics).splitlines()
        return [parse_stored(line, self.metrics, formats.LOG) for line in lines if line.strip()]

    def copy_labeling(self, other: "RunFolder") -> None:
        for checkpoint in other.checkpoints.glob("labeler*.safetensors"):
            if not (self.checkpoints / checkpoint.name).exists():
                with replacing(self.checkpoints / checkpoint.name) as scratch:
                    shutil.copyfile(checkpoint, scratch)

    def write_config(self, config: CfgNode) -> None:
        write_text(self.config, config.dump(sort_keys=False, allow_unicode=True, default_flow_style=None, width=120))

    def keep_edited_labels(self, *written: str | None) -> None:
        """Copy labels.csv aside, unless it has one of the digests that reidkit has `written` it with."""
        if self.labels.exists() and file_digest(self.labels) not in written:
            kept = next(path for number in count(1) if not (path := self.path / f"labels-kept-{number}.csv").exists())
            with replacing(kept) as scratch:
                shutil.copy2(self.labels, scratch)
            logger.warning("%s may hold corrections, so it is kept as %s.", self.labels, kept.name)

    def _stored_config(self) -> dict[str, Any]:
        if not isinstance(parse(text := read_text(self.config, limit=MAX_BYTES), str(self.config)), dict):
            raise UsageError(f"{self.config} is damaged, so the run cannot resume.")
        try:
            stored = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError) as error:
            raise UsageError(f"{self.config} is damaged, so the run cannot resume: {error}") from None
        return formats.upgraded(stored, formats.CONFIG, self.config)


def default_folders(config: str | Path, ending: str = "") -> Iterator[Path]:
    name = f"{Path(config).parent.name}-{Path(config).stem}{ending}".lstrip(".-")
    return (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))


def _plain(config: CfgNode) -> Any:
    return yaml.safe_load(config.dump())
