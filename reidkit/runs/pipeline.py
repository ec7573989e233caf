"""A training run: label, link, train, score, store."""

import logging
import platform
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from torch import Tensor

import reidkit
from reidkit.config import Experiment, Overrides, load_experiment
from reidkit.crossmodal import CrossModal, Handover, NoAssigner, TrueAssigner
from reidkit.data import UNKNOWN, Dataset, ImageSet, Modality
from reidkit.errors import UsageError
from reidkit.files import FORMAT
from reidkit.inference import Model
from reidkit.labeling import FixedLabels, GivenLabeler, Labeler, SelfTraining, TrueLabeler
from reidkit.labeling.table import write_labels
from reidkit.labels import renumber, require_clusters
from reidkit.registry import Registry
from reidkit.runs.board import Board
from reidkit.runs.diagnostics import diagnose
from reidkit.runs.folder import RunFolder
from reidkit.runs.monitor import Monitor
from reidkit.runs.scorer import Scorer
from reidkit.training import Method, Procedure, Source, Stage, TrainedLabeler
from reidkit.training.loop import Loop

logger = logging.getLogger(__name__)


def train(
    config: str | Path | None,
    overrides: Overrides = (),
    *,
    output: str | Path | None = None,
    resume: bool = False,
    registry: Registry | None = None,
    labeled_by: Path | None = None,
) -> dict[str, Any]:
    """Do what `reidkit train` does, and return the contents of results.json.

    When resuming, `config` may be None, for the run's own. `labeled_by` is a finished run with the very same
    labeling stage, which is then not trained again.
    """
    if config is None:
        if not (resume and output):
            raise UsageError("Name a recipe with --config, or a run to continue with --resume --output RUN.")
        config = RunFolder(Path(output)).config
    folder = RunFolder(Path(output)) if output else RunFolder.default(Path(config), resume)
    registry = registry or Registry.discover()
    experiment = load_experiment(config, overrides, registry)
    folder.check(experiment.config, resume)
    if resume and not folder.config.exists():
        logger.info("%s has no run to resume, so a new one starts.", folder.path)
    with experiment.runtime.borrowed():
        run = Run(experiment, folder, registry)
        with folder.claimed(experiment.config, resume):
            if labeled_by:
                folder.copy_labeling(RunFolder(labeled_by))
            return run.execute()


class Run:
    def __init__(self, experiment: Experiment, folder: RunFolder, registry: Registry) -> None:
        """Read everything that could be wrong, before the run folder is made."""
        self.experiment, self.config, self.folder, self.registry = experiment, experiment.config, folder, registry
        self.dataset = dataset = experiment.read_data()
        runtime, last = experiment.runtime, experiment.last_procedure
        dataset.require_training(spectra := experiment.spectra)
        counts = ", ".join(f"{len(dataset.training(modality)):,} {modality}" for modality in spectra)
        logger.info("Training on %s images (%s, %s) into %s", counts, runtime.device, runtime.precision, folder.path)
        fingerprint = dataset.fingerprint()
        self.source, source_fingerprint = self._source(fingerprint)
        board = Board(folder.board) if self.config.train.tensorboard else None
        self.monitor = Monitor(folder, dataset, fingerprint + source_fingerprint, logs={}, board=board)
        self.given = self._given_labels()
        # Built only so that an architecture that does not fit the backbone fails now.
        experiment.encoder(experiment.labeler_procedure.model, "none")
        runtime.reseed(self.config.seed, "untrained")
        untrained = experiment.encoder(last.model)
        self.scorer = Scorer(experiment, dataset, last.preprocessing)
        # Decoded now, so that a corrupt file is found before the labeler's hours of training.
        self.images = {modality: self._load(dataset, last, modality) for modality in spectra}
        self.untrained = self.scorer.score(untrained, last.mirror)

    def execute(self) -> dict[str, Any]:
        procedure, last = self.experiment.method, self.experiment.last_procedure
        handover, method = self._label()
        if isinstance(procedure, CrossModal):
            method = procedure.train(self._stage("train", procedure, self.config.train), self._link(handover))
        assert method is not None

        write_labels(self.folder.labels, self.dataset, method.labels())
        model = Model(method.encoder, self.experiment.backbone_description, last.preprocessing, last.mirror)
        model.save(self.folder.model)
        results = self._results(method)
        self.folder.write_config(self.config)
        self.folder.write_results(results)
        self.folder.report.unlink(missing_ok=True)
        if self.config.train.report:
            from reidkit.runs.reporting import report_finished  # It loads matplotlib, which takes a second.

            report_finished(self.folder, self.experiment, model)
        return results

    def _source(self, target_fingerprint: str) -> tuple[Source | None, str]:
        if self.experiment.read_source is None:
            return None, ""
        source = self.experiment.read_source()
        source.require_training(["visible"])
        fingerprint = source.fingerprint()
        if source.root.samefile(self.dataset.root) or fingerprint == target_fingerprint:
            raise UsageError("The source set is the data set itself, so its identities would leak. Choose another.")
        images = self._load(source, self.experiment.labeler_procedure, "visible")
        if UNKNOWN in (people := source.identities("visible")):
            raise UsageError(
                f"A source set needs an identity for every visible training image. {source.root} lacks some."
            )
        labels = people.unique(return_inverse=True)[1]
        return Source(images, labels), f"+{fingerprint}"

    def _given_labels(self) -> dict[Modality, Tensor] | None:
        labeler = self.experiment.labeler
        if not isinstance(labeler, GivenLabeler):
            return None
        return {modality: renumber(labeler.read(self.dataset, modality)) for modality in self.experiment.method.spectra}

    def _label(self) -> tuple[Handover, Method | None]:
        """The labeling stage's result, and the method that it trained, if the run will need that."""
        labeler, procedure, recipe = self.experiment.labeler, self.experiment.labeler_procedure, self.experiment.method
        if self.given and not recipe.uses_labeler_weights:
            return Handover(self.given), None
        if isinstance(labeler, TrainedLabeler):
            labels = {}
            # Visible comes last, so that its network is the one handed over.
            for modality in reversed(recipe.spectra):
                stage = self._stage(f"labeler-{modality}", procedure, self.config.labeler)
                method = labeler.train(replace(stage, source=self.source), modality)
                labels[modality], plain = method.labels()[modality], None
        else:
            plain = FixedLabels(self.given) if self.given else cast(Labeler, labeler)
            stage = self._stage("labeler", procedure, self.config.labeler)
            method = stage.fit(cast(SelfTraining, procedure).method(stage, recipe.spectra, plain))
            labels = dict(method.labels())
        if not recipe.uses_labeler_weights:
            return Handover(labels, labeler=plain), None
        return Handover(labels, method.encoder, plain), method

    def _link(self, handover: Handover) -> Handover:
        for modality, labels in handover.labels.items():
            require_clusters(labels, modality)
        assigner = self.experiment.assigner
        if isinstance(assigner, TrueAssigner):
            return replace(handover, true_classes=assigner.read(self.dataset, handover.labels["visible"]))
        return handover if isinstance(assigner, NoAssigner) else replace(handover, assigner=assigner)

    def _stage(self, name: str, procedure: Procedure, length: Any) -> Stage:
        runtime, config, last = self.experiment.runtime, self.config, self.experiment.last_procedure
        runtime.reseed(config.seed, name)
        monitor, images = self.monitor, partial(self._load, self.dataset, procedure)
        if procedure.preprocessing == last.preprocessing:
            images = partial(self.images.__getitem__)
            if self.scorer.searches and (procedure is last or self.experiment.method.uses_labeler_weights):
                score = partial(self.scorer.score, mirror=procedure.mirror)
                monitor = replace(monitor, score=score, score_every=config.train.evaluate_every)
        loop = Loop(runtime, monitor, config.seed, config.train.compile, config.train.cuda_graph)
        encoder = partial(self.experiment.encoder, procedure.model)
        return Stage(name, procedure.optimizer, length.epochs, length.steps, images, encoder, loop)

    def _load(self, dataset: Dataset, procedure: Procedure, modality: Modality) -> ImageSet:
        device = self.experiment.runtime.device
        return ImageSet.load(dataset.root, dataset.training(modality), procedure.preprocessing, device)

    def _setting(self) -> str:
        experiment = self.experiment
        true_links = isinstance(experiment.assigner, TrueAssigner)
        if isinstance(experiment.labeler, TrueLabeler):
            return "semi-supervised" if isinstance(experiment.method, CrossModal) and not true_links else "supervised"
        if true_links:
            return "true links"
        return "given labels" if self.given else "domain-adaptive" if self.source else "unsupervised"

    def _results(self, method: Method) -> dict[str, Any]:
        experiment, config = self.experiment, self.config
        names = {"labeler": config.labeler.name, "assigner": config.assigner.name, "method": config.method.name}
        return {
            "format": FORMAT,
            "results": self.scorer.score(method.encoder, experiment.last_procedure.mirror),
            "untrained": self.untrained,
            "labels": diagnose(self.dataset, method),
            "setting": self._setting(),
            "source": config.source.name,
            "checkpoint": "last epoch",
            "data": {"name": config.data.name, **self.dataset.details, "fingerprint": self.monitor.fingerprint},
            "seed": config.seed,
            "device": str(experiment.runtime.device),
            "precision": experiment.runtime.precision,
            "training_seconds": sum(entry.get("seconds", 0) for log in self.monitor.logs.values() for entry in log),
            "plugins": {kind: self.registry.get(kind, name).plugin for kind, name in names.items()},
            "versions": {"reidkit": reidkit.__version__, "python": platform.python_version()}
            | {package: version(package) for package in ("torch", "kornia")},
            "run": str(self.folder.path),
        }
