"""Config files and overrides as a list of layers, in which the later ones win."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from reidkit.errors import UsageError, suggest
from reidkit.utils import formats
from reidkit.utils.files import read_text

MAX_BYTES = 2**18
MAX_VALUES = 20_000
MAX_FILES = 64
MAX_DEPTH = 32
NULLS = ("", "~", "null", "Null", "NULL")
COMMAND_LINE, OVERRIDES = "the command line", "the overrides"

_PACKAGE = Path(__file__).resolve().parents[1]
RECIPES = _PACKAGE if (_PACKAGE / "projects").is_dir() else _PACKAGE.parent
"""Holds projects/ and configs/: inside the package when installed, beside it in a checkout."""


Overrides = Sequence[str] | Mapping[str, Any]
"""Words as on the command line, or values by dotted key."""


class Layer(NamedTuple):
    value: Any
    source: str
    """Where it was written, for error messages."""
    rank: float = 0


class TextLoader(yaml.BaseLoader):
    """Leaves scalars as text, so that the declared type decides what `1e-4`, `007` or `no` means."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in NULLS:
                raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse(text: str, source: str) -> Any:
    try:
        # The scanner's time grows with the square of the depth, so depth is checked as the events arrive.
        steps = (
            isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            for event in yaml.parse(text)
        )
        if any(depth > MAX_DEPTH for depth in accumulate(steps)):
            raise yaml.YAMLError(f"it nests more than {MAX_DEPTH} levels deep")
        tree = yaml.load(text, TextLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{source} is not valid YAML: {error}") from None
    # Aliases let a few lines stand for billions of values.
    pending, count = [(tree, 0)], 0
    while pending:
        node, depth = pending.pop()
        if (count := count + 1) > MAX_VALUES or depth > MAX_DEPTH:
            raise UsageError(f"{source} expands to more than {MAX_VALUES:,} values, or {MAX_DEPTH} levels.")
        items = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        pending += ((item, depth + 1) for item in items)
    return tree


def at_home(path: str | Path) -> Path:
    """With ~ expanded. Unlike pathlib's, this leaves alone a name such as ~old that is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def locate(name: str | Path, folder: Path = Path()) -> Path:
    """A config on disk, or else among the packaged recipes."""
    for path in (folder / at_home(name), RECIPES / name):
        if path.is_file():
            return path.resolve()
    recipes = (path.relative_to(RECIPES).as_posix() for path in (RECIPES / "projects").glob("*/*.yaml"))
    raise UsageError(f"There is no config file {folder / name}, and no such recipe. {suggest(str(name), recipes)}")


def read_layers(name: str | Path, count_images: Callable[[], int] = lambda: 0) -> list[Layer]:
    """A file's layers: those of each `_BASE_` in turn, those of the `_BY_SIZE_` file that fits, then its own."""
    layers: list[Layer] = []

    def visit(path: Path, chain: tuple[Path, ...]) -> None:
        if path in chain:
            raise UsageError(f"_BASE_ goes in a circle: {' -> '.join(map(str, (*chain, path)))}")
        if len(layers) + len(chain) >= MAX_FILES:
            raise UsageError(f"{name} inherits from more than {MAX_FILES} files.")
        tree = parse(read_text(path, limit=MAX_BYTES), str(path)) or {}
        if not isinstance(tree, dict):
            raise UsageError(f"{path} must be YAML with `key: value` lines.")
        if "format" in tree:
            tree = _as_text(formats.upgraded(tree, formats.CONFIG, path))
        bases = tree.pop("_BASE_", None) or []
        bases = bases if isinstance(bases, list) else [bases]
        if sizes := tree.pop("_BY_SIZE_", None):
            if not isinstance(sizes, dict) or "0" not in sizes or not all(str(key).isdecimal() for key in sizes):
                raise UsageError(f"_BY_SIZE_ (in {path}) must map numbers of images, from 0 up, to files.")
            bases = [*bases, sizes[max((key for key in sizes if float(key) <= count_images()), key=float)]]
        for base in bases:
            visit(locate(str(base).replace("\\", "/"), path.parent), (*chain, path))
        layers.append(Layer(_nest(list(tree.items()), str(path)), str(path)))

    visit(locate(name), ())
    return layers


def read_overrides(words: Overrides) -> Layer:
    """`key=value` words, or `key value` pairs, as one layer. So only repeats of one key depend on their order."""
    if isinstance(words, Mapping):
        return Layer(_nest(list(_as_text(words).items()), OVERRIDES), OVERRIDES)
    pairs, remaining = [], iter([words] if isinstance(words, str) else words)
    for word in remaining:
        key, equals, text = word.partition("=")
        value = text if equals else next(remaining, None)
        if value is None:
            raise UsageError(f"The override '{word}' has no value. Write {word}=VALUE.")
        pairs.append((key, None if value in (*NULLS, "None") else value))
    return Layer(_nest(pairs, COMMAND_LINE), COMMAND_LINE)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Sections as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def keys_set_by_user(layers: Sequence[Layer]) -> set[str]:
    """The dotted keys of the overrides, and of every file that is not a packaged recipe."""
    packaged = tuple(str(RECIPES / folder) for folder in ("projects", "configs"))
    return {key for layer in layers if not layer.source.startswith(packaged) for key in flatten(layer.value)}


def _as_text(value: Any) -> Any:
    """Python values as a file would give them."""
    if isinstance(value, Mapping):
        return {str(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return None if value is None else str(value)


def _nest(pairs: Sequence[tuple[Any, Any]], source: str, depth: int = 0) -> dict[str, Any]:
    """Turn dotted keys into sections."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{source} nests more than {MAX_DEPTH} levels deep.")
    tree: dict[str, Any] = {}
    sections: dict[str, list[tuple[str, Any]]] = {}
    for key, value in pairs:
        head, dot, rest = str(key).partition(".")
        if dot or isinstance(value, dict):
            sections.setdefault(head, []).extend([(rest, value)] if dot else value.items())
            tree.setdefault(head, None)
        else:
            tree[head] = value
    for head, inner in sections.items():
        section = _nest(inner, source, depth + 1)
        # `sampler=x sampler.instances=2` is short for `sampler.name=x sampler.instances=2`.
        tree[head] = section if tree[head] is None else {"name": tree[head], **section}
    return tree
