"""A training run: label, link, train, score, store."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from reidkit.assigners import FileAssigner, NoAssigner, TrueAssigner, linked_classes
from reidkit.config import Experiment, Overrides, load_experiment
from reidkit.config.layers import flatten
from reidkit.config.resuming import as_begun
from reidkit.data import MODALITIES, UNKNOWN, Dataset, ImageSet, Modality
from reidkit.data.images import kept_on_host
from reidkit.errors import UsageError
from reidkit.evaluation.health import image_findings
from reidkit.evaluation.search import FeaturesOf
from reidkit.inference import Model
from reidkit.labeling import ConstraintOptions, FixedLabels, Labeler, LabelReader, TrueLabeler
from reidkit.labeling.label_files import labels_digest
from reidkit.labels import renumber, require_clusters
from reidkit.methods import Handover
from reidkit.methods.cluster_contrast import SelfTraining
from reidkit.methods.contract import with_terms
from reidkit.models import Encoder
from reidkit.registry import Registry
from reidkit.runs.diagnostics import diagnose
from reidkit.runs.fitting import fit_run
from reidkit.runs.folder import RunFolder
from reidkit.runs.health import examine, image_figures
from reidkit.runs.inputs import Inputs
from reidkit.runs.monitor import Monitor
from reidkit.runs.notes import notes_on
from reidkit.runs.scorer import Scorer, versions
from reidkit.runs.storing import store
from reidkit.runs.tensorboard import TensorBoardLog
from reidkit.training import Method, Procedure, Source, Stage, TrainedLabeler
from reidkit.training.loop import Loop
from reidkit.utils import formats
from reidkit.utils.distributed import current_world, joined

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
    registry = registry or Registry.discover()
    experiment = load_experiment(config, overrides, registry)
    runtime = experiment.runtime
    with runtime.borrowed(), runtime.advising(), joined(runtime.device) as world, ExitStack() as claim:
        folder = RunFolder(Path(world.on_main(lambda: str(output or RunFolder.default(Path(config), resume).path))))
        if resume:
            experiment = as_begun(experiment, world.on_main(folder.begun), registry)
        world.on_main(lambda: folder.check(experiment.config, resume))
        if resume and not folder.config.exists():
            logger.info("%s has no run to resume, so a new one starts.", folder.path)
        run = Run(experiment, folder, registry)
        world.on_main(lambda: claim.enter_context(folder.claimed(experiment.config, run.inputs, resume)))
        if labeled_by:
            world.on_main(lambda: folder.copy_labeling(RunFolder(labeled_by)))
        return run.execute()


class Run:
    def __init__(self, experiment: Experiment, folder: RunFolder, registry: Registry) -> None:
        """Read everything that could be wrong, before the run folder is made."""
        self.experiment, self.config, self.folder, self.registry = experiment, experiment.config, folder, registry
        self.dataset = dataset = experiment.read_data()
        runtime, last = experiment.runtime, experiment.last_procedure
        dataset.require_training(modalities := experiment.modalities)
        if isinstance(experiment.method, Procedure):
            modalities = [each for each in MODALITIES if dataset.training(each)]
        counts = ", ".join(f"{len(dataset.training(modality)):,} {modality}" for modality in modalities)
        logger.info("Training on %s images (%s, %s) into %s", counts, runtime.device, runtime.precision, folder.path)
        for note in notes_on(experiment):
            logger.warning("%s", note)
        source = self._read_source()
        options = getattr(experiment.method, "constraints", None)
        self.known = options if isinstance(options, ConstraintOptions) else None
        self.constraints = self.known.read(dataset) if self.known else None
        self.setting = self.known.setting(dataset) if self.known else "unsupervised"
        code, tracks = registry.outside_code(experiment.factories), bool(self.known and self.known.tracks)
        self.inputs = Inputs.take(self.config, dataset, source, code, tracks)
        settings = {key: value for key, value in flatten(self.config).items() if not Path(str(value)).is_absolute()}
        current_world().require_same("settings", repr([settings, runtime.precision]))
        current_world().require_same("data", self.inputs.digest())
        fingerprint = "+".join(each.fingerprint() for each in (dataset, source) if each)
        self.fit = fit_run(experiment, dataset, source)
        self.on_host = self.fit is not None and self.fit.on_host
        self.source = self._load_source(source) if source else None
        tensorboard = TensorBoardLog(folder.tensorboard) if self.config.train.tensorboard else None
        self.monitor = Monitor(folder, dataset, fingerprint, logs={}, tensorboard=tensorboard)
        self.given, self.people = self._given_labels(), self._given_people()
        if experiment.labeler_procedure:
            # Built only so that an architecture that does not fit the backbone fails now.
            experiment.encoder(experiment.labeler_procedure.model, "none")
        runtime.reseed(self.config.seed, "untrained")
        self.start = experiment.encoder(last.model)
        with kept_on_host(self.on_host):
            self.scorer = Scorer(experiment, dataset, last.test_preprocessing)
        # Decoded now, so that a corrupt file is found before the labeler's hours of training.
        self.images = {modality: self._load(dataset, last, modality) for modality in modalities}
        self.image_figures = image_figures(dataset, modalities)
        for finding in image_findings(self.image_figures):
            logger.warning("%s", finding.reason)
        self.untrained = self.scorer.score(self.start, last.mirror)

    def execute(self) -> dict[str, Any]:
        procedure = self.experiment.method
        handover, method = self._label()
        if isinstance(procedure, Procedure):
            stage = self._stage("train", procedure, self.config.train)
            handover = replace(handover, modalities=tuple(self.images), constraints=self.constraints)
            method = self.experiment.train_method(stage, self._link(handover))
        assert method is not None

        test_features = self.scorer.embed(method.encoder, self.experiment.last_procedure.mirror)
        results = self._results(method, test_features)
        current_world().on_main(lambda: self._store(method, results, test_features))
        return results

    def _store(self, method: Method, results: dict[str, Any], test_features: FeaturesOf) -> None:
        experiment, last = self.experiment, self.experiment.last_procedure
        backbone, trained_on = experiment.backbone_description, self.inputs.trained_on
        model = Model(method.encoder, backbone, last.test_preprocessing, last.mirror, trained_on)
        store(self.folder, experiment, self.dataset, model, method.labels(), method.links(), results, test_features)

    def _read_source(self) -> Dataset | None:
        if self.experiment.read_source is None:
            return None
        source = self.experiment.read_source()
        source.require_training(["visible"])
        if source.root.samefile(self.dataset.root) or source.fingerprint() == self.dataset.fingerprint():
            raise UsageError("The source set is the data set itself, so its identities would leak. Choose another.")
        if UNKNOWN in source.identities("visible"):
            raise UsageError(f"A source set needs the identity of each visible image, and {source.root} lacks some.")
        return source

    def _load_source(self, source: Dataset) -> Source:
        assert self.experiment.labeler_procedure is not None
        images = self._load(source, self.experiment.labeler_procedure, "visible")
        return Source(images, source.identities("visible").unique(return_inverse=True)[1])

    def _given_labels(self) -> dict[Modality, Tensor] | None:
        labeler = self.experiment.labeler
        if not isinstance(labeler, LabelReader):
            return None
        return {modality: renumber(labeler.read(self.dataset, modality)) for modality in self._labelled_modalities()}

    def _given_people(self) -> tuple[Tensor, Tensor] | None:
        assigner = self.experiment.assigner
        if isinstance(assigner, FileAssigner):
            assigner = assigner.beside(self.experiment.labeler)
        return assigner.people(self.dataset) if isinstance(assigner, TrueAssigner) else None

    def _labelled_modalities(self) -> list[Modality]:
        return [each for each in self.experiment.method.modalities if self.dataset.training(each)]

    def _label(self) -> tuple[Handover, Method | None]:
        """The labeling stage's result, and the method that it trained, if the run will need that."""
        labeler, procedure = self.experiment.labeler, self.experiment.labeler_procedure
        modalities, continued = self._labelled_modalities(), self.experiment.needs.labeler_weights
        if procedure is None or (self.given and not continued):
            return Handover(self.given or {}), None
        if self.experiment.needs.clusters and not isinstance(labeler, TrainedLabeler):
            return Handover({}, labeler=cast(Labeler, labeler)), None
        images = len(self.dataset.train) + (len(self.source.images) if self.source else 0)
        if isinstance(labeler, TrainedLabeler):
            labels = {}
            # Visible comes last, so that its network is the one handed over.
            for modality in reversed(modalities):
                stage = self._stage(f"labeler-{modality}", procedure, self.config.labeler)
                method = labeler.train(with_terms(replace(stage, source=self.source), {}, images), modality)
                labels[modality], plain = method.labels()[modality], None
        else:
            plain = FixedLabels(self.given) if self.given else cast(Labeler, labeler)
            stage = with_terms(self._stage("labeler", procedure, self.config.labeler), {}, images)
            method = stage.fit(cast(SelfTraining, procedure).method(stage, modalities, plain))
            labels = dict(method.labels())
        if not continued:
            return Handover(labels, labeler=plain), None
        return Handover(labels, method.encoder, plain), method

    def _link(self, handover: Handover) -> Handover:
        for modality, labels in handover.labels.items():
            require_clusters(labels, modality)
        assigner = self.experiment.assigner
        if self.people:
            return replace(handover, true_classes=linked_classes(*self.people, handover.labels["visible"]))
        assert not isinstance(assigner, TrueAssigner)
        return handover if isinstance(assigner, NoAssigner) else replace(handover, assigner=assigner)

    def _stage(self, name: str, procedure: Procedure, length: Any) -> Stage:
        runtime, config, last = self.experiment.runtime, self.config, self.experiment.last_procedure
        runtime.reseed(config.seed, name)
        monitor, images = self.monitor, partial(self._load, self.dataset, procedure)
        if procedure.preprocessing == last.preprocessing:
            images = partial(self.images.__getitem__)
            if self.scorer.searches and (procedure is last or self.experiment.needs.labeler_weights):
                score = partial(self.scorer.score, mirror=procedure.mirror)
                monitor = replace(monitor, score=score, score_every=config.train.evaluate_every)
        later = 0 if procedure is last else config.train.epochs * (config.train.steps or 0)
        section = "method" if name == "train" else "labeler"
        fit = self.fit.stages[section] if self.fit else None
        captures = config.train.cuda_graph and (self.fit is None or self.fit.captures(section))
        # The count is of the eager step. The compiler makes its own choice of what to keep.
        compiles = False if config.train.compile == "auto" and fit and any(fit.saving) else config.train.compile
        loop = Loop(runtime, monitor, config.seed, compiles, captures, later)

        def encoder(*arguments: Any, **options: Any) -> Encoder:
            built = self.experiment.encoder(procedure.model, *arguments, **options)
            return built.limit(fit.budget) if fit else built

        return Stage(name, procedure.optimizer, length.epochs, length.steps, images, encoder, loop)

    def _load(self, dataset: Dataset, procedure: Procedure, modality: Modality) -> ImageSet:
        device = self.experiment.runtime.device
        with kept_on_host(self.on_host):
            return ImageSet.load(dataset.root, dataset.training(modality), procedure.preprocessing, device)

    def _setting(self) -> str:
        experiment = self.experiment
        given_links = isinstance(experiment.assigner, FileAssigner)
        true_links = isinstance(experiment.assigner, TrueAssigner) and not given_links
        true_labels, crosses = isinstance(experiment.labeler, TrueLabeler), isinstance(experiment.method, Procedure)
        if self.setting == "supervised" or (true_labels and (true_links or not crosses)):
            return "supervised"
        used = {
            "semi-supervised": true_labels,
            "given labels": self.given and not true_labels,
            "domain-adaptive": self.source,
            "given links": given_links,
            self.setting.replace("unsupervised ", ""): self.setting != "unsupervised",
        }
        if true_links:
            return "true links"
        names = [name for name, is_used in used.items() if is_used]
        return self.setting if names in ([], ["with tracks"]) else ", ".join(names)

    def _results(self, method: Method, test_features: FeaturesOf) -> dict[str, Any]:
        experiment, config = self.experiment, self.config
        names = {"labeler": config.labeler.name, "assigner": config.assigner.name, "method": config.method.name}
        if experiment.labeler is None:
            del names["labeler"]
        names |= {"dataset": config.data.name, "evaluator": config.evaluation.name, "backbone": config.model.backbone}
        health = partial(examine, experiment, method, self.start, self.images, self.inputs, self.image_figures)
        return {
            "format": formats.RESULTS.version,
            "health": current_world().on_main(health),
            "results": self.scorer.score_features(test_features, experiment.last_procedure.mirror),
            "untrained": self.untrained,
            "labels": diagnose(self.dataset, method),
            "notes": dict(method.notes()),
            "labels_file": labels_digest(self.dataset, method.labels(), method.links()),
            "setting": self._setting(),
            "source": config.source.name,
            "checkpoint": "last epoch",
            "data": {
                "name": config.data.name,
                **self.dataset.details,
                "fingerprint": self.monitor.fingerprint,
                "contents": self.inputs.digest(),
            },
            "seed": config.seed,
            "device": str(experiment.runtime.device),
            "processes": current_world().size,
            "precision": experiment.runtime.precision,
            "training_seconds": sum(entry.get("seconds", 0) for log in self.monitor.logs.values() for entry in log),
            "plugins": {kind: self.registry.get(kind, name).plugin for kind, name in names.items()},
            "versions": versions(),
            "run": str(self.folder.path),
        }
