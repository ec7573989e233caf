"""Contract checks for plugins' own tests. Each raises an AssertionError that says what is wrong."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.assigners import Assigner, Items, NoAssigner, TrueAssigner, call_assigner, needs_augmented_scores
from reidkit.config import Experiment, Overrides, configure, read_layers, read_overrides
from reidkit.config.listing import describe_component
from reidkit.data import MODALITIES, ImageSet
from reidkit.errors import UsageError
from reidkit.evaluation import label_quality
from reidkit.labeling import Labeler, Samples, TrueLabeler, call_labeler
from reidkit.labels import renumber
from reidkit.methods import Handover
from reidkit.registry import KINDS, Factory, Registry
from reidkit.training import Method, Stage
from reidkit.training.checkpoint import Checkpoint
from reidkit.training.loop import Loop
from reidkit.training.recording import Recording
from reidkit.utils.arrays import evenly
from reidkit.utils.device import Runtime

__all__ = ["check_assigner", "check_labeler", "check_method", "check_plugin"]

PEOPLE, IMAGES_EACH, WIDTH = 8, 32, 64
MINIATURE = (
    *("data.name=toy", "data.scale=tiny", "data.size=[32,16]", "model.backbone=resnet18", "model.weights=none"),
    *("device=cpu", "precision=fp32", "train.epochs=3", "train.steps=2"),
)


def check_labeler(make: Callable[[], Labeler], *, device: str = "auto") -> None:
    """Check the plain labeler that `make` returns. A class whose options all have defaults will do."""
    runtime, generator = Runtime.select(device), torch.Generator().manual_seed(0)
    people = torch.arange(PEOPLE).repeat(IMAGES_EACH)
    noise = 0.1 * torch.randn(len(people), WIDTH, generator=generator)
    distinct = torch.randn(PEOPLE, WIDTH, generator=generator)[people] + noise
    cases = {
        "well-separated people": distinct,
        "unrelated images": noise,
        "copies of one image": torch.ones(20, WIDTH),
        "two images": distinct[:2],
    }
    for modality in MODALITIES:
        for case, rows in cases.items():
            features, samples = F.normalize(rows).to(runtime.device), Samples(torch.arange(len(rows)) % 3, modality)
            labels = _repeatable(runtime, case, make, partial(call_labeler, features=features, samples=samples))
            if rows is distinct:
                quality = label_quality(people, labels)
                _require(labels.max() >= 1, f"On {case} it finds fewer than the 2 clusters that training needs.")
                _require(quality.r_ct > 0.9, f"On {case} it mixes them: {quality.r_ct:.0%} of a cluster is one person.")


def check_assigner(make: Callable[[], Assigner], *, device: str = "auto") -> None:
    """Check the assigner that `make` returns, on cosines as under ASM and PGM, and on OTLA's log-probabilities."""
    runtime, generator = Runtime.select(device), torch.Generator().manual_seed(0)
    right = torch.randperm(PEOPLE, generator=generator)
    obvious = 0.8 * F.one_hot(right) + 0.1 * torch.rand(PEOPLE, PEOPLE, generator=generator)
    cases = {
        "one obvious match for each": obvious,
        "more items than classes": 2 * torch.rand(30, 4, generator=generator) - 1,
        "more classes than items": 2 * torch.rand(3, 9, generator=generator) - 1,
        "equal scores": torch.zeros(6, 3),
    }
    for case, cosines in cases.items():
        for form, given in (("cosines", cosines), ("log-probabilities", (20 * cosines).double().log_softmax(dim=1))):
            scores, where = given.to(runtime.device, copy=True), f"{case}, as {form},"
            targets = _repeatable(runtime, where, make, partial(_assign, scores=scores))
            _require(scores.cpu().equal(given), f"On {where} it changes its scores, which the method goes on to use.")
            if cosines is obvious:
                _require(targets.cpu().equal(right), f"On {where} it gives {targets.tolist()}, not {right.tolist()}.")


def check_method(method: Factory | str, overrides: Overrides = (), *, registry: Registry | None = None) -> None:
    """Check on a CPU that a method's step could be recorded once and replayed, as it is on a GPU.

    `method` is a class, or a registered name. It trains for three epochs of two steps on 96 drawn images, with the
    `overrides`, and with a labeler that finds fewer clusters each time. The check fails if a step reads a value back
    to the host, if its shapes or Python numbers change, or if a tensor that it uses has been replaced.
    """
    registry = registry or Registry.discover()
    name = method if isinstance(method, str) else method.__name__
    if not isinstance(method, str):
        registry.add("method", name := f"{name}-{len(registry.components('method'))}", method)
    factory = registry.get("method", name).factory
    labeler = [] if getattr(getattr(factory, "needs", None), "labeler", None) else ["labeler.name=truth"]
    layers = [read_overrides([*MINIATURE, f"method.name={name}", *labeler]), read_overrides(overrides)]
    experiment = configure(layers, registry)
    runtime, options, length = experiment.runtime, experiment.last_procedure, experiment.config.train
    with runtime.borrowed(), tempfile.TemporaryDirectory() as folder:
        runtime.reseed("check")
        dataset, encoder = experiment.read_data(), partial(experiment.encoder, options.model)
        images = {
            each: ImageSet.load(dataset.root, dataset.training(each), options.preprocessing, runtime.device)
            for each in MODALITIES
        }
        loop = _CheckingLoop(runtime, _Scratch(Path(folder)), compile=False)
        stage = Stage("train", options.optimizer, length.epochs, length.steps, images.__getitem__, encoder, loop)
        experiment.train_method(stage, _handover(experiment))


def check_plugin(module: Any) -> None:
    """Check that the module's hook runs, that its names are free, and that a config can choose its components."""
    installed, own = Registry.discover(), Registry()
    own.install(module, module.__name__)
    components = [component for kind in KINDS for component in own.components(kind)]
    _require(components, f"{module.__name__} registers nothing.")
    for kind, name, factory, _ in components:
        rivals = [each for each in installed.components(kind) if each.name == name]
        for rival in rivals:
            _require(rival.factory is factory, f"The {kind} '{name}' is already registered by {rival.plugin}.")
        if not rivals:
            installed.add(kind, name, factory)
    for component in components:
        try:
            list(describe_component(component, installed))
            if component.kind in ("labeler", "assigner"):
                choice = read_overrides([f"{component.kind}.name={component.name}"])
                configure([*read_layers("projects/asm/toy.yaml"), choice], installed)
        except UsageError as error:
            _require("is required" in str(error), f"The {component.kind} '{component.name}' cannot be used: {error}")


def _assign(assigner: Assigner, scores: Tensor) -> Tensor:
    # Each column is an axis, so that the features tell the same story as the scores.
    sides = F.normalize(scores - scores.mean(dim=1, keepdim=True)).float(), torch.eye(scores.shape[1]).to(scores.device)
    rows, columns = (
        Items(features, torch.eye(2).to(features)[side].repeat(len(features), 1), MODALITIES[1 - side])
        for side, features in enumerate(sides)
    )
    augmented = [scores] if needs_augmented_scores(assigner) else []
    return call_assigner(assigner, scores, *augmented, rows=rows, columns=columns).targets


def _handover(experiment: Experiment) -> Handover:
    if experiment.labeler is None:
        return Handover({})
    dataset, assigner, calls = experiment.read_data(), experiment.assigner, count()
    labels = {each: renumber(TrueLabeler().read(dataset, each)) for each in MODALITIES}

    def dwindling(features: Tensor, samples: Samples) -> Tensor:
        known = labels[samples.modality]
        return known[evenly(len(known), len(features))].clamp(max=max(2, PEOPLE - 1 - next(calls) // 2))

    handover = Handover({each: labels[each] for each in experiment.method.modalities}, labeler=dwindling)
    if isinstance(assigner, TrueAssigner):
        return replace(handover, true_classes=assigner.read(dataset, labels["visible"]))
    return handover if isinstance(assigner, NoAssigner) else replace(handover, assigner=assigner)


class _Scratch:
    """An observer that keeps nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def checkpoint(self, stage: str) -> Checkpoint:
        return Checkpoint(self.folder / stage, "")

    def inspect(self, method: Method, epoch: int | None) -> dict[str, Any]:
        return {}

    def record(self, *arguments: Any, **options: Any) -> None:
        pass


class _CheckingLoop(Loop):
    def _captured(self, what: str, function: Callable[..., Tensor], snapshot: object) -> Callable[..., Tensor]:
        """Record every call, and compare it with the first."""
        first: list[Recording] = []

        def checked(inputs: Any) -> Tensor:
            recording = Recording(function, inputs)
            if not first:
                first.append(recording)
            for was, now in zip_longest(first[0].outline(), recording.outline()):
                _require(was == now, f"A shape, a number or a branch changes between steps: {was} became {now}.")
            for before, after in zip(first[0].state(), recording.state(), strict=True):
                if before.data_ptr() != after.data_ptr():
                    name = next(_names(after, getattr(function, "method", None)), f"A tensor of {list(after.shape)}")
                    raise AssertionError(f"{name} was replaced between steps. Refill it in place, as with `copy_`.")
            return recording.output

        return checked


def _names(tensor: Tensor, method: Method | None) -> Iterator[str]:
    for prefix, module in method.named_modules() if method else ():
        held = {**vars(module), **dict(module.named_buffers(recurse=False))}
        yield from (f"`{prefix}.{name}`".replace("`.", "`") for name, value in held.items() if value is tensor)


def _repeatable(runtime: Runtime, case: str, make: Callable[[], Any], call: Callable[[Any], Tensor]) -> Tensor:
    answers = []
    with runtime.borrowed():
        for _ in range(2):
            runtime.reseed("check")
            try:
                answers.append(call(make()))
            except Exception as error:
                raise AssertionError(f"On {case} it fails: {error}") from error
    _require(answers[0].equal(answers[1]), f"On {case} one seed gives two answers, so a run could not be repeated.")
    return answers[0]


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
