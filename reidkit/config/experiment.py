"""The builder: a whole run's sections, resolved against the registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from yacs.config import CfgNode

from reidkit.assigners import Assigner, NoAssigner, TrueAssigner, needs_augmented_scores
from reidkit.config.layers import Layer
from reidkit.config.schema import DEFAULTS, Schema, check_keys, mappings, only, options_of, section
from reidkit.config.sections import ArchitectureKeys, DataKeys, EvaluationKeys, Length, RunKeys, TrainKeys, WeightKeys
from reidkit.crossmodal import CrossModal, NoMethod
from reidkit.data import MODALITIES, Dataset, Modality
from reidkit.errors import UsageError
from reidkit.evaluation import Evaluator
from reidkit.labeling import Labeler, LabelReader
from reidkit.models import Architecture, Backbone, Encoder
from reidkit.models.weights import Weights, starting_encoder
from reidkit.registry import Factory, Registry
from reidkit.training import Procedure, TrainedLabeler
from reidkit.utils.device import Runtime

SECTIONS = ("data", "source", "model", "labeler", "assigner", "method", "train", "evaluation")


@dataclass(frozen=True)
class Scoring:
    """The part of a config that evaluation needs."""

    config: CfgNode
    """Every key with its value, as config.yaml stores it."""
    runtime: Runtime
    read_data: Callable[[], Dataset]
    evaluator: Evaluator


@dataclass(frozen=True)
class Experiment(Scoring):
    backbone: Callable[[], Backbone]
    backbone_description: dict[str, Any]
    weights: Weights
    labeler: TrainedLabeler | LabelReader | Labeler
    labeler_procedure: Procedure
    """The labeler itself if it has its own training, else the self-training around it."""
    assigner: Assigner | TrueAssigner | NoAssigner
    method: CrossModal | NoMethod
    read_source: Callable[[], Dataset] | None
    layers: Sequence[Layer]
    """What it was configured from."""
    factories: Sequence[Factory]
    """Of its components, nested ones included."""

    @property
    def last_procedure(self) -> Procedure:
        """The one whose network is the run's model."""
        return self.method if isinstance(self.method, CrossModal) else self.labeler_procedure

    @property
    def modalities(self) -> Sequence[Modality]:
        """Those that some stage trains on."""
        return MODALITIES if isinstance(self.method, CrossModal) else self.method.modalities

    def encoder(self, architecture: Architecture, weights: Weights | None = None) -> Encoder:
        """A new one on the device, by default with the run's starting weights."""
        encoder = starting_encoder(self.backbone(), architecture, weights or self.weights, bf16=self.runtime.bf16)
        return encoder.to(self.runtime.device)


def configure(layers: Sequence[Layer], registry: Registry, *, carry_over: bool = True) -> Experiment:
    """Check every key, name and value, and build the components. No data is read.

    With `carry_over`, the self-training's keys survive a switch among plain labelers.
    """
    builder = _Builder(layers, registry)
    scoring = builder.scoring()
    model = builder.model()
    method = builder.method()
    labeler = builder.labeler(method, carry_over)
    assigner = builder.assigner(method)
    read_source = builder.source(labeler[0])
    origin = layers, builder.schema.used
    return Experiment(builder.config(), *scoring, *model, *labeler, assigner, method, read_source, *origin)


def configure_scoring(layers: Sequence[Layer], registry: Registry) -> Scoring:
    """The same for evaluation alone, which does not need the plugins that trained the model."""
    builder = _Builder(layers, registry)
    scoring = builder.scoring()
    return Scoring(builder.config(), *scoring)


class _Builder:
    def __init__(self, layers: Sequence[Layer], registry: Registry) -> None:
        self.layers = [layer._replace(rank=rank) for rank, layer in enumerate(layers, start=1)]
        self.schema = Schema(registry)
        self.tree: dict[str, Any] = {}
        self.switch_rank: float = 0
        """Of the layer that last changed the method. Earlier layers were written for another."""
        check_keys(self.layers, [*options_of(RunKeys), *SECTIONS], "")

    def config(self) -> CfgNode:
        order = [*options_of(RunKeys), *SECTIONS]
        config = CfgNode({key: self.tree[key] for key in order if key in self.tree})
        config.freeze()
        return config

    def scoring(self) -> tuple[Runtime, Callable[[], Dataset], Evaluator]:
        tree, run = self.schema.instance(RunKeys, self.layers, "", SECTIONS)
        self.tree |= tree
        reader = self._component("dataset", "data", DataKeys, fallback="toy")
        evaluator = self._component("evaluator", "evaluation", EvaluationKeys, getattr(reader, "evaluator", None))
        return Runtime.select(run.device, run.precision), reader.read, evaluator

    def model(self) -> tuple[Callable[[], Backbone], dict[str, Any], Weights]:
        layers = self._section("model", "backbone")
        component, kept = self.schema.choose("backbone", layers, "model", name_key="backbone", fallback="resnet50")
        weights_tree, weights = self._keys(WeightKeys, layers, "model")
        shared, _ = self._keys(ArchitectureKeys, layers, "model")
        tree, arguments = self.schema.arguments(component.factory, kept, "model", ["backbone", *weights_tree, *shared])
        self.tree["model"] = {"backbone": component.name, **weights_tree, **tree, **shared}
        return partial(component.factory, **arguments), {"name": component.name, "options": tree}, weights.weights

    def method(self) -> CrossModal | NoMethod:
        component, kept = self.schema.choose("method", section(self.layers, "method"), "method")
        self.switch_rank = kept[0].rank if len(kept) < len(self._section("method", "name")) else 0
        layers = kept if component.factory is NoMethod else self._with_shared(kept)
        tree, method = self.schema.instance(component.factory, layers, "method", ["name"])
        self.tree["method"] = {"name": component.name, **tree}
        self.tree["train"], _ = self.schema.instance(TrainKeys, self._section("train"), "train")
        if not isinstance(method, NoMethod):
            _expect(method, "method", CrossModal)
            self.tree["train"] |= _length(self.tree["train"], method)
        return method

    def labeler(self, method: CrossModal | NoMethod, carry_over: bool) -> tuple[Any, Procedure]:
        layers = self._section("labeler", "name")
        component, kept = self.schema.choose("labeler", layers, "labeler")
        length, _ = self._keys(Length, layers, "labeler")
        factory, others = component.factory, ["name", *length]
        if _trains_itself(factory):
            tree, labeler = self.schema.instance(factory, self._with_shared(kept), "labeler", others)
            procedure = labeler
        else:
            training = method.self_training
            others += options_of(type(training))
            if carry_over:
                kept = [*only(self._of_plain_labelers(layers[: len(layers) - len(kept)]), others[1:]), *kept]
            # Another method's first stage may have had keys that this one's lacks.
            stale = [layer for layer in kept if layer.rank < self.switch_rank]
            kept = [*only(stale, [*others, *options_of(factory)]), *kept[len(stale) :]]
            tree, labeler = self.schema.instance(factory, kept, "labeler", others)
            _expect(labeler, "labeler", LabelReader, or_callable=True)
            defaults = Layer(self.schema.describe_options(training), DEFAULTS)
            training_tree, procedure = self._keys(type(training), self._with_shared([defaults, *kept]), "labeler")
            tree |= training_tree
        self.tree["labeler"] = {"name": component.name, **_length(length, procedure), **tree}
        return labeler, procedure

    def assigner(self, method: CrossModal | NoMethod) -> Any:
        layers = section(self.layers, "assigner")
        self.tree["assigner"], assigner = self.schema.component("assigner", layers, "assigner", method.assigner)
        _expect(assigner, "assigner", (TrueAssigner, NoAssigner), or_callable=True)
        chosen = f"method.name={self.tree['method']['name']}"
        if method.assigner == "none" and not isinstance(assigner, NoAssigner):
            raise UsageError(f"{chosen} takes no assigner. Set assigner.name=none.")
        if needs_augmented_scores(assigner) and not method.augmented_scores:
            raise UsageError(
                f"assigner.name={self.tree['assigner']['name']} needs scores from channel-augmented visible images, "
                f"and {chosen} makes none. Its own assigner is {method.assigner}."
            )
        return assigner

    def source(self, labeler: object) -> Callable[[], Dataset] | None:
        layers, reader = self._section("source", "name"), None
        self.tree["source"] = {"name": None}
        for unsetting in [layer for layer in layers if layer.value.get("name", "") is None][-1:]:
            layers = [layer for layer in layers if layer.rank >= unsetting.rank]
        if any(value is not None for layer in layers for value in layer.value.values()):
            self.tree["source"], reader = self.schema.component("dataset", layers, "source")
        try:
            check = labeler.check_source if isinstance(labeler, TrainedLabeler) else TrainedLabeler().check_source
            check(reader is not None)
        except ValueError as error:
            raise UsageError(f"labeler.name={self.tree['labeler']['name']}: {error}") from None
        return reader.read if reader else None

    def _of_plain_labelers(self, dropped: Sequence[Layer]) -> Sequence[Layer]:
        """The self-training is the same for every plain labeler, so its keys survive a switch among them."""
        try:
            component, kept = self.schema.choose("labeler", dropped, "labeler")
        except UsageError:  # There was no switch, or it was away from a labeler that is not installed.
            return []
        if _trains_itself(component.factory):
            return []
        return [*self._of_plain_labelers(dropped[: len(dropped) - len(kept)]), *kept]

    def _section(self, key: str, name_key: str | None = None) -> list[Layer]:
        return mappings(section(self.layers, key), key, name_key)

    def _keys(self, keys: Factory, layers: Sequence[Layer], key: str) -> tuple[dict[str, Any], Any]:
        return self.schema.instance(keys, only(layers, options_of(keys)), key)

    def _component(self, kind: str, key: str, keys: Factory, fallback: str | None) -> Any:
        layers = self._section(key, "name")
        component, kept = self.schema.choose(kind, layers, key, fallback=fallback)
        own, _ = self._keys(keys, layers, key)
        tree, built = self.schema.instance(component.factory, kept, key, ["name", *own])
        self.tree[key] = {"name": component.name, **tree, **own}
        return built

    def _with_shared(self, layers: Sequence[Layer]) -> list[Layer]:
        """A stage's layers, with data.size and model.* just under the layer that set each of them."""
        shared = [
            last._replace(value={"size": last.value}) for last in _last_set(self._section("data", "name"), "size")
        ]
        for name in options_of(ArchitectureKeys):
            for last in _last_set(self._section("model", "backbone"), name):
                shared.append(last._replace(value={"model": {name: last.value}}))
        return sorted([*shared, *layers], key=lambda layer: layer.rank)


def _trains_itself(factory: Factory) -> bool:
    return isinstance(factory, type) and issubclass(factory, TrainedLabeler)


def _last_set(layers: Sequence[Layer], key: str) -> list[Layer]:
    """The last word on a key, unless that is null."""
    return [last for last in section(layers, key)[-1:] if last.value is not None]


def _length(given: dict[str, Any], procedure: Procedure) -> dict[str, Any]:
    return {key: getattr(procedure, key) if given[key] is None else given[key] for key in ("epochs", "steps")}


def _expect(component: object, key: str, bases: type | tuple[type, ...], *, or_callable: bool = False) -> None:
    if not isinstance(component, bases) and not (or_callable and callable(component)):
        wanted = "callable" if or_callable else f"a subclass of {getattr(bases, '__name__', bases)}"
        raise UsageError(f"{key}.name: {type(component).__name__} cannot be used, because it is not {wanted}.")
