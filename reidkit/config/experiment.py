"""The builder: a whole run's sections, resolved against the registry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from yacs.config import CfgNode

from reidkit.assigners import Assigner, NoAssigner, TrueAssigner, needs_augmented_scores
from reidkit.config.layers import Layer, flatten, keys_set_by_user, read_overrides
from reidkit.config.schema import DEFAULTS, Schema, check_keys, mappings, only, options_class, options_of, section
from reidkit.config.sections import ArchitectureKeys, DataKeys, EvaluationKeys, Length, RunKeys, TrainKeys, WeightKeys
from reidkit.config.suiting import backbone_settings
from reidkit.crossmodal import CrossModal, NoMethod
from reidkit.data import MODALITIES, Dataset, Modality
from reidkit.errors import UsageError
from reidkit.evaluation import Evaluator
from reidkit.labeling import Labeler, LabelReader
from reidkit.losses import Loss
from reidkit.methods import Handover, Needs
from reidkit.methods.contract import with_terms
from reidkit.models import Architecture, Backbone, Encoder
from reidkit.models.weights import Weights, starting_encoder
from reidkit.options import Weight
from reidkit.registry import Factory, Registry
from reidkit.training import Method, Procedure, Stage, Term, TrainedLabeler
from reidkit.training.terms import check_changes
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
    backbone: partial[Backbone]
    backbone_description: dict[str, Any]
    weights: Weights
    labeler: TrainedLabeler | LabelReader | Labeler | None
    labeler_procedure: Procedure | None
    """The labeler itself if it has its own training, else the self-training around it. None with no labeler."""
    assigner: Assigner | TrueAssigner | NoAssigner
    method: Procedure | NoMethod
    """The method's options."""
    method_factory: Factory
    needs: Needs
    losses: Mapping[str, Term]
    """What method.losses changes."""
    read_source: Callable[[], Dataset] | None
    layers: Sequence[Layer]
    """What it was configured from."""
    factories: Sequence[Factory]
    """Of its components, nested ones included."""
    dropped: Sequence[str]
    """The keys that a change of name left without effect."""
    suited: Mapping[str, Any] = field(default_factory=dict)
    """The values that the backbone brought, by dotted key."""

    @property
    def last_procedure(self) -> Procedure:
        """The one whose network is the run's model."""
        last = self.labeler_procedure if isinstance(self.method, NoMethod) else self.method
        assert last is not None
        return last

    @property
    def modalities(self) -> Sequence[Modality]:
        """Those that the run cannot do without."""
        return MODALITIES if self.needs.infrared else ("visible",)

    def train_method(self, stage: Stage, handover: Handover) -> Method:
        stage = with_terms(stage, self.losses, sum(len(stage.images(each)) for each in handover.modalities))
        if isinstance(self.method, CrossModal):
            return self.method.train(stage, handover)
        method = self.method_factory(self.method, stage, handover)
        return stage.fit(method, default_steps=method.default_steps)

    def encoder(self, architecture: Architecture, weights: Weights | None = None) -> Encoder:
        """A new one on the device, by default with the run's starting weights."""
        encoder = starting_encoder(self.backbone(), architecture, weights or self.weights)
        return encoder.use(self.runtime).to(self.runtime.device)


def configure(layers: Sequence[Layer], registry: Registry, *, carry_over: bool = True) -> Experiment:
    """Check every key, name and value, and build the components. No data is read.

    With `carry_over`, the self-training's keys survive a switch among plain labelers.
    """
    written, asked = _configure(layers, registry, carry_over), keys_set_by_user(layers)
    changes, before = backbone_settings(written.config, written.backbone, asked), flatten(written.config)
    if not (suited := {key: value for key, value in changes.items() if value != before[key]}):
        return written
    experiment = _configure([*layers, read_overrides(changes)], registry, carry_over)
    return replace(experiment, layers=layers, dropped=written.dropped, suited=suited)


def _configure(layers: Sequence[Layer], registry: Registry, carry_over: bool) -> Experiment:
    builder = _Builder(layers, registry)
    scoring = builder.scoring()
    model = builder.model()
    # A loss or a labeler may draw its first parameters as it is built.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(builder.tree["seed"] % 2**63)
        method, factory, needs = builder.method()
        losses = builder.losses(method)
        labeler, procedure = builder.labeler(needs, carry_over)
        assigner = builder.assigner(needs)
    read_source = builder.source(labeler)
    origin = layers, builder.schema.used, builder.dropped()
    return Experiment(
        builder.config(),
        *scoring,
        *model,
        labeler,
        procedure,
        assigner,
        method,
        factory,
        needs,
        losses,
        read_source,
        *origin,
    )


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

    def model(self) -> tuple[partial[Backbone], dict[str, Any], Weights]:
        layers = self._section("model", "backbone")
        component, kept = self.schema.choose("backbone", layers, "model", name_key="backbone", fallback="resnet50")
        weights_tree, weights = self._keys(WeightKeys, layers, "model")
        shared, _ = self._keys(ArchitectureKeys, layers, "model")
        tree, arguments = self.schema.arguments(component.factory, kept, "model", ["backbone", *weights_tree, *shared])
        self.tree["model"] = {"backbone": component.name, **weights_tree, **tree, **shared}
        return partial(component.factory, **arguments), {"name": component.name, "options": tree}, weights.weights

    def method(self) -> tuple[Procedure | NoMethod, Factory, Needs]:
        component, kept = self.schema.choose("method", section(self.layers, "method"), "method")
        self.switch_rank = kept[0].rank if len(kept) < len(self._section("method", "name")) else 0
        factory, options = component.factory, options_class(component.factory)
        self.schema.used.append(factory)
        layers, others = (kept, ["name"]) if factory is NoMethod else (self._with_shared(kept), ["name", "losses"])
        tree, method = self.schema.instance(options, layers, "method", others)
        self.tree["method"] = {"name": component.name, **tree}
        self.tree["train"], _ = self.schema.instance(TrainKeys, self._section("train"), "train")
        if not isinstance(method, NoMethod):
            if not isinstance(method, CrossModal if options is factory else Procedure):
                raise UsageError(
                    f"method.name={component.name} cannot be used. It must be a subclass of Method whose Options "
                    "extend Procedure, or a subclass of CrossModal."
                )
            self.tree["train"] |= _length(self.tree["train"], method)
        return method, factory, getattr(method if options is factory else factory, "needs", Needs())

    def losses(self, method: Procedure | NoMethod) -> dict[str, Term]:
        _, kept = self.schema.choose("method", section(self.layers, "method"), "method")
        layers = mappings(section(kept, "losses"), "method.losses")
        own, changes = method.loss_terms() if isinstance(method, Procedure) else {}, {}
        for name in dict.fromkeys(name for layer in layers for name in layer.value):
            key, given = f"method.losses.{name}", section(layers, name)
            unset = max((layer.rank for layer in given if layer.value is None), default=0)
            self.schema.read[key] = unset
            if not (given := mappings([layer for layer in given if layer.rank > unset], key, "name")):
                continue
            tree: dict[str, Any] = {}
            loss, weight = None, None
            if any(layer.value.keys() - {"weight"} for layer in given):
                if (default := getattr(own.get(name), "loss", None)) is not None and not section(given, "name"):
                    given.insert(0, Layer(self.schema.describe(Loss, default), DEFAULTS))
                component, options = self.schema.choose("loss", given, key)
                tree, loss = self.schema.instance(component.factory, options, key, ["name", "weight"])
                tree = {"name": component.name, **tree}
                _expect(loss, key, (), or_callable=True)
            if weights := section(given, "weight"):
                tree["weight"], weight = self.schema.value(Weight, weights, f"{key}.weight")
            if tree:
                self.tree["method"].setdefault("losses", {})[name], changes[name] = tree, Term(loss, weight)
        if own:
            check_changes(changes, own)
        return changes

    def labeler(self, needs: Needs, carry_over: bool) -> tuple[Any, Procedure | None]:
        layers = self._section("labeler", "name")
        if needs.labeler:
            layers = [layer for layer in layers if layer.rank >= self.switch_rank]
        if needs.labeler == "none":
            if any(layer.value not in ({}, {"name": "none"}) for layer in layers):
                raise UsageError(f"method.name={self.tree['method']['name']} takes no labeler. Remove labeler.*.")
            self.tree["labeler"], self.schema.read["labeler.name"] = {"name": "none"}, len(self.layers)
            return None, None
        component, kept = self.schema.choose("labeler", layers, "labeler", fallback=needs.labeler)
        length, _ = self._keys(Length, layers, "labeler")
        factory, others = component.factory, ["name", *length]
        if _trains_itself(factory):
            tree, labeler = self.schema.instance(factory, self._with_shared(kept), "labeler", others)
            procedure = labeler
        else:
            training = needs.self_training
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

    def assigner(self, needs: Needs) -> Any:
        layers = section(self.layers, "assigner")
        self.tree["assigner"], assigner = self.schema.component("assigner", layers, "assigner", needs.assigner)
        _expect(assigner, "assigner", (TrueAssigner, NoAssigner), or_callable=True)
        chosen = f"method.name={self.tree['method']['name']}"
        if needs.assigner == "none" and not isinstance(assigner, NoAssigner):
            raise UsageError(f"{chosen} takes no assigner. Set assigner.name=none.")
        if needs_augmented_scores(assigner) and not needs.augmented_scores:
            raise UsageError(
                f"assigner.name={self.tree['assigner']['name']} needs scores from channel-augmented visible images, "
                f"and {chosen} makes none. Its own assigner is {needs.assigner}."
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

    def dropped(self) -> list[str]:
        """The components' keys that a layer sets, and that were read neither from it nor from a later one."""
        return list(
            dict.fromkeys(
                key
                for layer in self.layers
                for key, value in flatten(layer.value).items()
                if value is not None and "." in key and not key.startswith("source.")
                if not any(
                    rank >= layer.rank and f"{key}.name.".startswith(f"{read}.")
                    for read, rank in self.schema.read.items()
                )
            )
        )

    def _of_plain_labelers(self, dropped: Sequence[Layer]) -> Sequence[Layer]:
        """The self-training is the same for every plain labeler, so its keys survive a switch among them."""
        try:
            component, kept = Schema(self.schema.registry).choose("labeler", dropped, "labeler")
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
