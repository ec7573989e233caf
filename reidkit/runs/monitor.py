"""Watching training: label diagnostics, test scores and the log. Nothing here feeds back."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from reidkit.data import MODALITIES, Dataset, Modality
from reidkit.evaluation import label_agreement
from reidkit.models import Encoder
from reidkit.runs.diagnostics import diagnose
from reidkit.runs.folder import RunFolder
from reidkit.runs.tensorboard import TensorBoardLog
from reidkit.training import Method
from reidkit.training.checkpoint import Checkpoint, Position
from reidkit.utils import formats
from reidkit.utils.distributed import current_world
from reidkit.utils.files import write_text

logger = logging.getLogger(__name__)

ANNOUNCED = {
    "loss": "loss {:.3f}",
    "visible/clusters": "visible: {} clusters",
    "visible/left_out": "{} left out",
    "visible/r_plq": "R_plq {:.3f}",
    "infrared/clusters": "infrared: {} clusters",
    "infrared/left_out": "{} left out",
    "infrared/accuracy": "{:.1%} right",
    "test/rank1": "Rank-1 {:.1%}",
    "test/mAP": "mAP {:.1%}",
    "seconds": "{:.0f} s",
}


@dataclass(frozen=True)
class Monitor:
    folder: RunFolder
    dataset: Dataset
    fingerprint: str
    logs: dict[str, list[dict[str, Any]]]
    """Each stage's entries, shared by all the monitors of one run."""
    score: Callable[[Encoder], list[dict[str, Any]]] | None = None
    score_every: int = 0
    tensorboard: TensorBoardLog | None = None
    last_labels: WeakKeyDictionary[Method, dict[Modality, Tensor]] = field(default_factory=WeakKeyDictionary)

    def checkpoint(self, stage: str) -> Checkpoint:
        return Checkpoint(self.folder.checkpoints / f"{stage}.safetensors", self.fingerprint)

    def inspect(self, method: Method, epoch: int | None) -> dict[str, Any]:
        entry = {**diagnose(self.dataset, method), **method.notes()}
        labels = {modality: values.cpu().clone() for modality, values in method.labels().items()}
        for modality, before in self.last_labels.get(method, {}).items():
            entry[f"{modality}/stability"] = label_agreement(before, labels[modality])
        self.last_labels[method] = labels
        if self.score and self.score_every and epoch is not None and (epoch + 1) % self.score_every == 0:
            first = self.score(method.encoder)[0]
            entry |= {f"test/{key}": first[key] for key in ("rank1", "mAP", "mINP")}
        return entry

    def record(self, stage: str, position: Position, *, announce: bool) -> None:
        self.logs[stage] = position.log
        if not current_world().is_main:
            return
        entries = (formats.LOG.stamp({"stage": name, **entry}) for name, log in self.logs.items() for entry in log)
        write_text(self.folder.metrics, "".join(json.dumps(entry) + "\n" for entry in entries))
        if self.tensorboard:
            self.tensorboard.record(stage, position.log)
        if not announce:
            logger.info("%s: restored after %d epochs", stage, position.epochs)
            return
        entry = position.log[-1]
        figures = ", ".join(text.format(entry[key]) for key, text in ANNOUNCED.items() if key in entry)
        logger.info("%s %s | %s", stage, f"epoch {entry['epoch']}" if "epoch" in entry else "final", figures)
        for modality in MODALITIES:
            self._warn_of_collapse(entry, modality)

    def _warn_of_collapse(self, entry: dict[str, Any], modality: Modality) -> None:
        if f"{modality}/clusters" not in entry:
            return
        clusters, largest = entry[f"{modality}/clusters"], entry[f"{modality}/largest"]
        images = len(self.dataset.training(modality))
        if 2 * largest > images:
            logger.warning(
                "One of %d %s clusters holds %d of the %d images. Unless those are one person, lower labeler.eps.",
                clusters,
                modality,
                largest,
                images,
            )
        elif clusters == 0 and modality == "visible" and "epoch" not in entry:
            logger.warning("All %d visible images are left out of every cluster. Raise labeler.eps.", images)
