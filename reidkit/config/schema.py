"""Config keys from constructors: each typed argument is a key, and each default is written once, in the code."""

import dataclasses
import inspect
from collections.abc import Collection, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from reidkit.augmentation import Named
from reidkit.config.layers import COMMAND_LINE, OVERRIDES, Layer
from reidkit.config.values import as_list, coerce, is_plain, plain
from reidkit.errors import UsageError, suggest
from reidkit.optim import Optimizer
from reidkit.options import Kind
from reidkit.registry import Component, Factory, Registry
from reidkit.training import Method, Procedure

REQUIRED = inspect.Parameter.empty
DEFAULTS = "the defaults"


class Option(NamedTuple):
    annotation: Any
    default: Any


class Resolved(NamedTuple):
    plain: Any
    """As config.yaml stores it."""
    built: Any
    """As a constructor takes it."""


def options_of(factory: Factory) -> dict[str, Option]:
    """The factory's arguments, except those whose default YAML cannot hold, such as a function."""
    try:
        parameters = inspect.signature(factory, eval_str=True).parameters
    except NameError as error:
        raise UsageError(f"The annotations of {factory.__qualname__} must resolve at run time: {error}") from None
    fields = {field.name: field for field in dataclasses.fields(factory)} if dataclasses.is_dataclass(factory) else {}
    options = {}
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        annotation, default = parameter.annotation, parameter.default
        if name in fields and callable(make := fields[name].default_factory):
            default = make()
        if annotation is parameter.empty:
            annotation = type(default) if isinstance(default, bool | int | float | str) else Any
        if default is REQUIRED or _is_structured(annotation) or is_plain(default):
            options[name] = Option(annotation, default)
    return options


def options_class(factory: Factory) -> Factory:
    """What the config builds: a `Method`'s options, or any other component itself."""
    is_method = isinstance(factory, type) and issubclass(factory, Method)
    return getattr(factory, "Options", Procedure) if is_method else factory


def section(layers: Sequence[Layer], key: str) -> list[Layer]:
    """What each layer says under one key."""
    return [layer._replace(value=layer.value[key]) for layer in layers if key in layer.value]


def last_name(layers: Sequence[Layer], key: str) -> str | None:
    """The component that a section names in the end, if any."""
    names = section(mappings(section(layers, key), key, "name"), "name")
    return names[-1].value if names else None


def only(layers: Sequence[Layer], keys: Collection[str]) -> list[Layer]:
    return [layer._replace(value={key: layer.value[key] for key in layer.value if key in keys}) for layer in layers]


def mappings(layers: Sequence[Layer], key: str, name_key: str | None = None) -> list[Layer]:
    """The layers of a section. Where it is a component, a bare word is its name."""
    result = []
    for layer in layers:
        if isinstance(layer.value, str) and name_key:
            result.append(layer._replace(value={name_key: layer.value}))
        elif isinstance(layer.value, dict):
            result.append(layer)
        elif layer.value is not None:
            raise UsageError(f"{key} (in {layer.source}) is a section. Set one of its keys, as in {key}.KEY=VALUE.")
    return result


def check_keys(layers: Sequence[Layer], valid: Collection[str], key: str) -> None:
    prefix = f"{key}." if key else ""
    for layer in layers:
        for name in layer.value:
            if name not in valid:
                hint = suggest(name, valid).replace("Did you mean '", f"Did you mean '{prefix}")
                raise UsageError(f"Unknown key '{prefix}{name}' in {layer.source}. {hint}")


class Schema:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.used: list[Factory] = []
        """Every factory that has been given arguments."""
        self.read: dict[str, float] = {}
        """For each dotted key that was read, the rank of the last layer that set it."""

    def describe(self, annotation: Any, value: Any) -> Any:
        """A default as config would spell it. A default component's attributes must mirror its arguments."""
        if isinstance(value, Named):
            return {"name": value.name}
        if kind := _kind(annotation):
            return {"name": self.registry.name_of(kind, value), **self.describe_options(value)}
        if item := _component_item(annotation):
            return [self.describe(item, each) for each in value]
        return self.describe_options(value) if dataclasses.is_dataclass(annotation) else plain(value)

    def describe_options(self, instance: Any) -> dict[str, Any]:
        options = options_of(type(instance))
        return {name: self.describe(option.annotation, getattr(instance, name)) for name, option in options.items()}

    def choose(
        self, kind: str, layers: Sequence[Layer], key: str, *, name_key: str = "name", fallback: str | None = None
    ) -> tuple[Component, list[Layer]]:
        """The component last named, and its layers. A change of name drops the earlier ones, unless to a subclass."""
        self._refuse_null(kind, layers, key, name_key)
        naming: Layer | None = None
        kept: list[Layer] = []
        for layer in mappings(layers, key, name_key):
            if (name := layer.value.get(name_key)) is not None:
                if naming and name != naming.value:
                    kept = self._inherited(kind, str(naming.value), str(name), kept)
                naming = layer._replace(value=name)
            kept.append(layer)
        if naming is None and fallback is None:
            raise UsageError(f"{key}.{name_key} is not set. {suggest('', self._names(kind))}")
        name, source = (naming.value, naming.source) if naming else (fallback, DEFAULTS)
        self.read[f"{key}.{name_key}"] = naming.rank if naming else 0
        try:
            return self.registry.get(kind, str(name)), kept
        except UsageError as error:
            raise UsageError(f"{key}.{name_key} (in {source}): {error}") from None

    def arguments(self, factory: Factory, layers: Sequence[Layer], key: str, others: Collection[str] = ()) -> Resolved:
        """The factory's keyword arguments. The layers may also hold the keys in `others`."""
        self.used.append(factory)
        options = options_of(factory)
        if clash := options.keys() & others:
            raise UsageError(
                f"{factory.__qualname__} cannot have an argument '{min(clash)}': {key} already has that key."
            )
        check_keys(layers, [*options, *others], key)
        tree, arguments = {}, {}
        for name, (annotation, default) in options.items():
            given, inner = section(layers, name), f"{key}.{name}".lstrip(".")
            if default is REQUIRED and not given:
                raise UsageError(f"{inner} is required. Add {inner}=VALUE to the command.")
            if default is not REQUIRED:
                described = self.describe(annotation, default)
                if not given and not _is_structured(annotation):
                    tree[name], arguments[name] = described, default
                    continue
                given.insert(0, Layer(described, DEFAULTS))
            tree[name], arguments[name] = self.value(annotation, given, inner)
        return Resolved(tree, arguments)

    def instance(self, factory: Factory, layers: Sequence[Layer], key: str, others: Collection[str] = ()) -> Resolved:
        tree, arguments = self.arguments(factory, layers, key, others)
        try:
            return Resolved(tree, factory(**arguments))
        except ValueError as error:
            raise UsageError(f"{key}: {error}") from None

    def component(self, kind: str, layers: Sequence[Layer], key: str, fallback: str | None = None) -> Resolved:
        component, kept = self.choose(kind, layers, key, fallback=fallback)
        if kind == "optimizer" and Optimizer not in getattr(component.factory, "__mro__", ()):
            raise UsageError(f"{key}.name={component.name} cannot be used. It must be a subclass of Optimizer.")
        tree, built = self.instance(component.factory, kept, key, ["name"])
        return Resolved({"name": component.name, **tree}, built)

    def value(self, annotation: Any, layers: Sequence[Layer], key: str) -> Resolved:
        if kind := _kind(annotation):
            return self.component(kind, layers, key)
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            return self.instance(annotation, mappings(layers, key), key)
        last = layers[-1]
        value, trees, self.read[key] = last.value, None, last.rank
        if item := _component_item(annotation):
            listed = as_list(value) if isinstance(value, str) else value
            if not isinstance(listed, list):
                raise UsageError(f"{key} (in {last.source}) must be a list of names, or of {{name: ..., option: ...}}.")
            parts = [self.value(item, [last._replace(value=each)], f"{key}[{n}]") for n, each in enumerate(listed)]
            value, trees = [part.built for part in parts], [part.plain for part in parts]
        try:
            built = coerce(annotation, value)
        except ValueError as error:
            raise UsageError(f"{key}={last.value!r:.80} (in {last.source}) is not valid: {error}.") from None
        return Resolved(plain(built) if trees is None else trees, built)

    def _inherited(self, kind: str, old: str, new: str, layers: Sequence[Layer]) -> list[Layer]:
        """The options that a subclass shares with the component that it replaces. A data set's are its own."""
        factories = {each.name: each.factory for each in self.registry.components(kind)}
        base, derived = factories.get(old), factories.get(new)
        if kind == "dataset" or not (isinstance(base, type) and base in getattr(derived, "__mro__", ())[1:]):
            return only(layers, options_of(Optimizer)) if kind == "optimizer" else []
        lost = options_of(options_class(base)).keys() - options_of(options_class(factories[new])).keys()
        return only(layers, {key for layer in layers for key in layer.value} - lost)

    def _refuse_null(self, kind: str, layers: Sequence[Layer], key: str, name_key: str) -> None:
        """A null name could mean `none` or the default, and an ablation would be wrong under either guess."""
        # In a file, a null section is only an empty one.
        words = [
            layer._replace(value={name_key: None})
            if layer.value is None and layer.source in (COMMAND_LINE, OVERRIDES)
            else layer
            for layer in layers
        ]
        for last in section(mappings(words, key, name_key), name_key)[-1:]:
            if last.value is None:
                names = self._names(kind)
                hint = f"For no {kind}, write {key}.{name_key}=none." if "none" in names else suggest("", names)
                raise UsageError(f"{key}.{name_key} is not set: it is null in {last.source}. {hint}")

    def _names(self, kind: str) -> set[str]:
        return {component.name for component in self.registry.components(kind)}


def _is_structured(annotation: Any) -> bool:
    return bool(_kind(annotation) or _component_item(annotation)) or dataclasses.is_dataclass(annotation)


def _kind(annotation: Any) -> str | None:
    marks = get_args(annotation)[1:] if get_origin(annotation) is Annotated else [getattr(annotation, "kind", None)]
    return next((mark.name for mark in marks if isinstance(mark, Kind)), None)


def _component_item(annotation: Any) -> Any:
    """For a tuple of components, the annotation of one."""
    bare = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    items = get_args(bare) if get_origin(bare) is tuple else ()
    return items[0] if items and _kind(items[0]) else None
