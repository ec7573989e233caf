"""The settings that a backbone brings. They replace those of the packaged recipes, which suit a ResNet."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from reidkit.config.layers import flatten


def backbone_settings(config: Mapping[str, Any], backbone: partial[Any], asked: Collection[str]) -> dict[str, Any]:
    """Return overrides, by dotted key, for every stage. The keys that the user has `asked` for keep their values.

    A backbone's factory may have `stage_defaults(**options)`, which returns `model.*` and `optimizer.*` keys.
    """
    if not (config["model"]["backbone_defaults"] and hasattr(backbone.func, "stage_defaults")):
        return {}
    preferred = backbone.func.stage_defaults(**backbone.keywords)
    changes: dict[str, Any] = {}
    for key, value in flatten({stage: config[stage] for stage in ("labeler", "method")}).items():
        ending = ".".join(key.split(".")[-2:])
        if {key, ending, key.removesuffix(".name")} & set(asked):
            # Said again, since a change of the optimiser's name would drop it.
            changes |= {key: value} if ending.startswith("optimizer.") else {}
        elif preferred.get(ending, value) != value:
            changes[key] = preferred[ending]
    return changes
