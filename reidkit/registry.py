"""Components by kind and name, gathered from plugins."""

import hashlib
import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pluggy

from reidkit.errors import UsageError, suggest

KINDS = (
    "dataset",
    "backbone",
    "labeler",
    "assigner",
    "method",
    "loss",
    "sampler",
    "augmentation",
    "evaluator",
    "optimizer",
    "schedule",
)

Factory = Callable[..., Any]
PluginFiles = str | Path | Iterable[str | Path]

_files: ContextVar[tuple[tuple[Path, ModuleType], ...]] = ContextVar("plugin_files", default=())


class Component(NamedTuple):
    kind: str
    name: str
    factory: Factory
    plugin: str


class Hooks:
    @pluggy.HookspecMarker("reidkit")
    def reidkit_register(self, registry: "Registry") -> None:
        """Add the plugin's components with `registry.add(kind, name, factory)`."""


class Registry:
    """Holds the components that plugins have registered, by kind and name."""

    def __init__(self, plugin: str = "this program") -> None:
        self.failures: dict[str, str] = {}
        """Why each broken plugin did not load."""
        self._plugin = plugin
        self._components: defaultdict[tuple[str, str], list[Component]] = defaultdict(list)

    @classmethod
    def discover(cls, points: Iterable[EntryPoint] | None = None) -> "Registry":
        """Load the installed plugins one by one, so that a broken one cannot stop the others.

        The files of any enclosing `plugin_files` block are added to them.
        """
        registry = cls()
        for point in entry_points(group="reidkit") if points is None else points:
            plugin = f"{point.name} ({point.dist.name} {point.dist.version})" if point.dist else point.name
            try:
                registry.install(point.load(), plugin)
            except (Exception, SystemExit) as error:
                registry.failures[plugin] = f"{type(error).__name__}: {error}"
        for path, module in _files.get():
            registry.install(module, path.name)
        return registry

    def install(self, module: object, plugin: str) -> None:
        """Add all the components of one plugin or, if its hook fails, none."""
        if isinstance(module, type):
            raise TypeError(f"the entry point is the class {module.__name__}; it must be a module")
        manager = pluggy.PluginManager("reidkit")
        manager.add_hookspecs(Hooks)
        manager.register(module, plugin)
        manager.check_pending()
        if not manager.hook.reidkit_register.get_hookimpls():
            raise TypeError("it has no function reidkit_register(registry) marked with @reidkit.hookimpl")
        staged = Registry(plugin)
        manager.hook.reidkit_register(registry=staged)
        for key, components in staged._components.items():
            self._components[key] += components

    def add(self, kind: str, name: str, factory: Factory) -> None:
        """Register a class, or a function that makes the component. Its arguments become config keys."""
        if kind not in KINDS:
            raise UsageError(f"'{kind}' is not a kind of component. {suggest(kind, KINDS)}")
        if not isinstance(name, str) or not callable(factory):
            raise UsageError(f"A {kind} needs a name and a class, not {name!r} and {factory!r}.")
        self._components[kind, name].append(Component(kind, name, factory, self._plugin))

    def components(self, kind: str) -> list[Component]:
        keys = sorted(key for key in self._components if key[0] == kind)
        return [component for key in keys for component in self._components[key]]

    def get(self, kind: str, name: str) -> Component:
        found = self._components.get((kind, name), [])
        if len(found) > 1:
            plugins = " and ".join(component.plugin for component in found)
            raise UsageError(f"The {kind} '{name}' is registered by both {plugins}. Uninstall or rename one.")
        if not found:
            broken = "".join(f"\nThe plugin {plugin} failed to load: {why}" for plugin, why in self.failures.items())
            cure = " If a file of yours registers it, add --plugin FILE.py (in Python, plugins=[...])."
            known = {component.name for component in self.components(kind)}
            raise UsageError(f"There is no {kind} named '{name}'. {suggest(name, known)}{cure}{broken}")
        return found[0]

    def outside_code(self, factories: Collection[Factory]) -> dict[str, str]:
        """A digest of the source of each of these components that does not ship with reidkit."""
        return {
            f"{each.kind} '{each.name}'": hashlib.sha256(repr(_source(each.factory)).encode()).hexdigest()[:16]
            for components in self._components.values()
            for each in components
            if each.factory in factories and "(reidkit " not in each.plugin
        }

    def name_of(self, kind: str, instance: object) -> str:
        for component in self.components(kind):
            if component.factory is type(instance):
                return component.name
        raise UsageError(f"{type(instance).__name__} is used as a default {kind}, but no plugin registers it.")


@contextmanager
def plugin_files(files: PluginFiles) -> Iterator[None]:
    """Run these Python files, and let everything inside the block use the components that they register."""
    loaded = dict(_files.get())
    for path in map(Path, [files] if isinstance(files, str | Path) else files):
        if (path := path.expanduser().resolve()) not in loaded:
            loaded[path] = _run_file(path)
    token = _files.set(tuple(loaded.items()))
    try:
        yield
    finally:
        _files.reset(token)


def _run_file(path: Path) -> ModuleType:
    if path.suffix != ".py" or not path.is_file():
        raise UsageError(f"A plugin is a Python file, and {path} is not one.")
    # The name cannot shadow an installed module, and dataclasses and type hints look the module up by it.
    module = ModuleType(f"plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    with _blaming(path):
        # Cached bytecode would miss an edit of the same length within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        Registry().install(module, path.name)
    return module


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise UsageError(f"The plugin {path} failed to load{where}: {type(error).__name__}: {error}") from error


def _source(factory: Factory) -> list[str]:
    """The whole package or module that defines it. Of a script, which holds much else, only its own definition."""
    factory = getattr(factory, "func", factory)
    package = sys.modules.get(str(factory.__module__).partition(".")[0])
    if package is not None and hasattr(package, "__path__"):
        files = sorted(path for folder in package.__path__ for path in Path(folder).rglob("[!.]*.py"))
    elif package is not None and package.__name__ != "__main__" and getattr(package, "__file__", None):
        files = [Path(str(package.__file__))]
    else:
        try:
            return [inspect.getsource(factory)]
        except (OSError, TypeError):  # It was typed at a prompt.
            return []
    return [path.read_text(encoding="utf-8", errors="replace") for path in files if path.is_file()]
