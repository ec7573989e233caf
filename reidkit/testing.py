"""Contract checks for plugins' own tests. Each raises an AssertionError that says what is wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.assigners import Assigner, call_assigner, needs_augmented_scores
from reidkit.config import configure, read_layers, read_overrides
from reidkit.config.listing import describe_component
from reidkit.data import MODALITIES
from reidkit.errors import UsageError
from reidkit.evaluation import label_quality
from reidkit.labeling import Labeler, Samples, call_labeler
from reidkit.registry import KINDS, Registry
from reidkit.utils.device import Runtime

__all__ = ["check_assigner", "check_labeler", "check_plugin"]

PEOPLE, IMAGES_EACH, WIDTH = 8, 32, 64


def check_labeler(make: Callable[[], Labeler], *, device: str = "auto") -> None:
    """`make` returns a new plain labeler. A class whose options all have defaults will do."""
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
    """`make` returns a new assigner. It gets cosines, as under ASM and PGM, and log-probabilities, as under OTLA."""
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


def check_plugin(module: Any) -> None:
    """The module's hook runs, and its names are free. Its labelers and assigners can be chosen in a config."""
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
    return call_assigner(assigner, scores, *([scores] if needs_augmented_scores(assigner) else []))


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
