"""The registered components with their options, as `reidkit plugins` prints them."""

import inspect
import textwrap
from collections.abc import Iterator, Sequence

import yaml
from tabulate import tabulate

from reidkit.config.schema import REQUIRED, Schema, options_class, options_of
from reidkit.registry import Component, Registry


def plugins_table(registry: Registry, kinds: Sequence[str]) -> str:
    """Every component with its options and their defaults, then whatever is broken."""
    tables, problems = [], [f"The plugin {name} failed to load: {why}" for name, why in registry.failures.items()]
    for kind in kinds:
        rows = []
        for component in registry.components(kind):
            try:
                registry.get(kind, component.name)
                rows.append([component.name, component.plugin, "\n".join(describe_component(component, registry))])
            except ValueError as error:
                problems.append(str(error))
        tables.append(tabulate(rows, [kind, "plugin", "options and defaults"], disable_numparse=True))
    return "\n\n".join([*tables, *dict.fromkeys(problems)])


def describe_component(component: Component, registry: Registry) -> Iterator[str]:
    # A dataclass without a docstring is given its signature as one.
    summary = inspect.cleandoc(component.factory.__doc__ or "").partition("\n")[0]
    if not summary.startswith(f"{getattr(component.factory, '__name__', '')}("):
        yield from textwrap.wrap(summary, 80)
    for name, (annotation, default) in options_of(options_class(component.factory)).items():
        if default is REQUIRED:
            yield f"- {name} (required)"
        else:
            text = yaml.safe_dump(
                [Schema(registry).describe(annotation, default)], default_flow_style=True, sort_keys=False
            )
            line = f"- {name}: {' '.join(text.split())[1:-1]}"
            yield from textwrap.wrap(line, 80, subsequent_indent="    ")
