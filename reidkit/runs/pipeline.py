"""A training run: label, link, train, score, store."""

import logging
import platform
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import reidkit
from reidkit.config import Experiment, configure, read_layers, read_overrides
from reidkit.crossmodal import Handover, NoAssigner, TrueAssigner
from reidkit.data import MODALITIES, ImageSet, Modality
from reidkit.errors import UsageError
from reidkit.files import FORMAT
from reidkit.inference import Model
from reidkit.labeling import GivenLabeler, SelfTraining, TrueLabeler
from reidkit.labeling.self_training import ClusterContrast
from reidkit.labeling.table import write_labels
from reidkit.labels import renumber, require_clusters
from reidkit.models import Architecture, Encoder
from reidkit.models.weights import load_weights
from reidkit.registry import Registry
from reidkit.runs.folder import RunFolder
from reidkit.runs.monitor import Monitor, diagnose
from reidkit.runs.scorer import Scorer
from reidkit.training import Method, Procedure, Stage, TrainedLabeler
from reidkit.training.loop import Loop

logger = logging.getLogger(__name__)


def train(
    config: str | Path | None,
    overrides: Sequence[str] = (),
    *,
    output: str | Path | None = None,
    resume: bool = False,
    registry: Registry | None = None,
) -> dict[str, Any]:
    """Do what `reidkit train` does, and return the contents of results.json.

    When resuming, `config` may be None, for the run's own.
    """
    if config is None:
        if not (resume and output):
            raise UsageError("Name a recipe with --config, or a run to continue with --resume --output RUN.")
        config = RunFolder(Path(output)).config
    folder = RunFolder(Path(output)) if output else RunFolder.default(Path(config), resume)
    registry = registry or Registry.discover()
    experiment = configure([*read_layers(config), read_overrides(overrides)], registry)
    folder.check(experiment.config, resume)
    with experiment.runtime.borrowed():
        run = Run(experiment, folder, registry)
        with folder.claimed(experiment.config, resume):
            return run.execute()


class Run:
    def __init__(self, experiment: Experiment, folder: RunFolder, registry: Registry) -> None:
        """Read everything that could be wrong, before the run folder is made."""
        self.began = time.perf_counter()
        self.experiment, self.config, self.folder, self.registry = experiment, experiment.config, folder, registry
        self.dataset = dataset = experiment.read_data()
        for modality in MODALITIES:
            if not dataset.training(modality):
                raise UsageError(f"{dataset.root} has no {modality} training images.")
        counts = ", ".join(f"{len(dataset.training(modality)):,} {modality}" for modality in MODALITIES)
        runtime = experiment.runtime
        logger.info("Training on %s images (%s, %s) into %s", counts, runtime.device, runtime.precision, folder.path)
        self.monitor = Monitor(folder, dataset, dataset.fingerprint(), logs={})
        self.given = self._given_labels()
        method = experiment.method
        runtime.reseed(self.config.seed, "untrained")
        untrained = self._encoder(method.model)
        self.scorer = Scorer(experiment, dataset, method.preprocessing)
        # Decoded now, so that a corrupt file is found before the labeler's hours of training.
        self.images = {modality: self._images(method, modality) for modality in MODALITIES}
        self.untrained = self.scorer.score(untrained, method.mirror)

    def execute(self) -> dict[str, Any]:
        procedure, train = self.experiment.method, self.config.train
        handover = self._link(self._label())
        score = partial(self.scorer.score, mirror=procedure.mirror)
        monitor = replace(self.monitor, linked=True, score=score, score_every=train.evaluate_every)
        stage = self._stage("train", procedure, train, monitor)
        method = procedure.train(replace(stage, images=self.images.__getitem__), handover)

        write_labels(self.folder.labels, self.dataset, method.labels())
        model = Model(method.encoder, self.experiment.backbone_description, procedure.preprocessing, procedure.mirror)
        model.save(self.folder.model)
        results = self._results(method)
        self.folder.write_config(self.config)
        self.folder.write_results(results)
        return results

    def _given_labels(self) -> Handover | None:
        labeler = self.experiment.labeler
        if not isinstance(labeler, GivenLabeler):
            return None
        return Handover({each: renumber(labeler.read(self.dataset, each)) for each in self.experiment.method.spectra})

    def _label(self) -> Handover:
        labeler, procedure = self.experiment.labeler, self.experiment.labeler_procedure
        spectra = self.experiment.method.spectra
        if isinstance(labeler, GivenLabeler):
            assert self.given is not None
            return self.given
        if isinstance(labeler, TrainedLabeler):
            labels = {}
            for modality in spectra:
                stage = self._stage(f"labeler-{modality}", procedure, self.config.labeler, self.monitor)
                labels[modality] = labeler.train(stage, modality).labels()[modality]
            return Handover(labels)
        stage = self._stage("labeler", procedure, self.config.labeler, self.monitor)
        images = {modality: stage.images(modality) for modality in spectra}
        method = stage.fit(ClusterContrast(cast(SelfTraining, procedure), stage.encoder(), images, labeler))
        return Handover(method.labels(), method.encoder, labeler)

    def _link(self, handover: Handover) -> Handover:
        for modality, labels in handover.labels.items():
            require_clusters(labels, modality)
        assigner = self.experiment.assigner
        if isinstance(assigner, TrueAssigner):
            return replace(handover, true_classes=assigner.read(self.dataset, handover.labels["visible"]))
        return handover if isinstance(assigner, NoAssigner) else replace(handover, assigner=assigner)

    def _stage(self, name: str, procedure: Procedure, length: Any, monitor: Monitor) -> Stage:
        runtime, config = self.experiment.runtime, self.config
        runtime.reseed(config.seed, name)
        loop = Loop(runtime, monitor, config.seed, config.train.compile, config.train.cuda_graph)
        images, encoder = partial(self._images, procedure), partial(self._encoder, procedure.model)
        return Stage(name, procedure, length.epochs, length.steps, images, encoder, loop)

    def _images(self, procedure: Procedure, modality: Modality) -> ImageSet:
        records, device = self.dataset.training(modality), self.experiment.runtime.device
        return ImageSet.load(self.dataset.root, records, procedure.preprocessing, device)

    def _encoder(self, architecture: Architecture) -> Encoder:
        backbone, runtime = self.experiment.backbone(), self.experiment.runtime
        load_weights(backbone, self.experiment.weights)
        return Encoder(backbone, architecture, bf16=runtime.bf16).to(runtime.device)

    def _results(self, method: Method) -> dict[str, Any]:
        experiment, config = self.experiment, self.config
        truths = isinstance(experiment.labeler, TrueLabeler) + 2 * isinstance(experiment.assigner, TrueAssigner)
        unlabelled = "given labels" if self.given else "unsupervised"
        names = {"labeler": config.labeler.name, "assigner": config.assigner.name, "method": config.method.name}
        return {
            "format": FORMAT,
            "results": self.scorer.score(method.encoder, experiment.method.mirror),
            "untrained": self.untrained,
            "labels": diagnose(self.dataset, method.labels(), linked=True),
            "setting": (unlabelled, "semi-supervised", "true links", "supervised")[truths],
            "checkpoint": "last epoch",
            "data": {"name": config.data.name, **self.dataset.details, "fingerprint": self.monitor.fingerprint},
            "seed": config.seed,
            "device": str(experiment.runtime.device),
            "precision": experiment.runtime.precision,
            "seconds": time.perf_counter() - self.began,
            "plugins": {kind: self.registry.get(kind, name).plugin for kind, name in names.items()},
            "versions": {"reidkit": reidkit.__version__, "python": platform.python_version()}
            | {package: version(package) for package in ("torch", "kornia")},
            "run": str(self.folder.path),
        }
