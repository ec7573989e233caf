"""What the command line prints."""

import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from tabulate import tabulate

from reidkit.config.schema import REQUIRED, Schema, options_of
from reidkit.registry import Component, Registry

METRICS = {"rank1": "Rank-1", "rank5": "Rank-5", "rank10": "Rank-10", "rank20": "Rank-20", "mAP": "mAP", "mINP": "mINP"}
QUALITY = {"r_gt": "R_gt", "r_ct": "R_ct", "p_v": "P_v", "q_v": "Q_v", "r_plq": "R_plq"}


def results_table(results: Mapping[str, Any]) -> str:
    models = {"untrained": results.get("untrained", []), results.get("setting", "trained"): results["results"]}
    rows = [
        [model, entry["mode"], entry["trials"], *(100 * entry[key] for key in METRICS)]
        for model, entries in models.items()
        for entry in entries
    ]
    table = tabulate(rows, ["model", "mode", "trials", *METRICS.values()], floatfmt=".1f")
    first = results["results"][0]
    facts = [f"{key} {first[key]}" for key in ("protocol", "gallery", "trial") if key in first]
    facts += [key for key in ("reranked", "mirror") if first.get(key)]
    return f"{table}\n\nPercent, from the last epoch. Data {results['data']['name']}, {', '.join(facts)}."


def labels_table(labels: Mapping[str, float]) -> str:
    columns = {"clusters": "clusters", "left_out": "left out", **QUALITY, "accuracy": "right class"}
    rows = [
        [modality, *(labels.get(f"{modality}/{key}") for key in columns)]
        for modality in ("visible", "infrared")
        if f"{modality}/clusters" in labels
    ]
    return tabulate(rows, ["labels", *columns.values()], floatfmt=".3f")


def plugins_table(registry: Registry, kinds: Sequence[str]) -> str:
    """Every component with its options and their defaults, then whatever is broken."""
    tables, problems = [], [f"The plugin {name} failed to load: {why}" for name, why in registry.failures.items()]
    for kind in kinds:
        rows = []
        for component in registry.components(kind):
            try:
                registry.get(kind, component.name)
                rows.append([component.name, component.plugin, "\n".join(_describe(component, Schema(registry)))])
            except ValueError as error:
                problems.append(str(error))
        tables.append(tabulate(rows, [kind, "plugin", "options and defaults"], disable_numparse=True))
    return "\n\n".join([*tables, *dict.fromkeys(problems)])


def _describe(component: Component, schema: Schema) -> Iterator[str]:
    # A dataclass without a docstring is given its signature as one.
    summary = inspect.cleandoc(component.factory.__doc__ or "").partition("\n")[0]
    if not summary.startswith(f"{getattr(component.factory, '__name__', '')}("):
        yield from textwrap.wrap(summary, 80)
    for name, (annotation, default) in options_of(component.factory).items():
        if default is REQUIRED:
            yield f"- {name} (required)"
        else:
            text = yaml.safe_dump([schema.describe(annotation, default)], default_flow_style=True, sort_keys=False)
            line = f"- {name}: {' '.join(text.split())[1:-1]}"
            yield from textwrap.wrap(line, 80, subsequent_indent="    ")
