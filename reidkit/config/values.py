"""Reading one value as its declared type."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import pydantic
import yaml

from reidkit.config.layers import at_home, parse
from reidkit.errors import UsageError, suggest

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True)
_ANYTHING: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(Any, config={"ser_json_inf_nan": "constants"})


def coerce(annotation: Any, value: Any) -> Any:
    """The value as the annotated type. The ValueError says what is wrong with it."""
    if annotation is Any and isinstance(value, str):
        with suppress(yaml.YAMLError, ValueError):
            parse(value, "the value")  # Text that is past the limits stays text.
            value = yaml.safe_load(value)
    adapter = pydantic.TypeAdapter(annotation, config=_CONFIG)
    problems: list[list[Any]] = []
    for reading in _readings(value):
        try:
            result = adapter.validate_python(reading)
        except pydantic.ValidationError as error:
            problems.append(error.errors())
            continue
        if isinstance(result, float) and math.isnan(result):
            raise ValueError("it must be a number, not NaN")
        return at_home(result).absolute() if isinstance(result, Path) else result
    if get_origin(annotation) is Literal:
        raise ValueError(suggest(str(value), map(str, get_args(annotation))).rstrip("."))
    # The most telling complaint is the first that is not merely "this is no list".
    errors = next((each for each in problems if each[0]["type"] not in ("tuple_type", "list_type")), problems[0])
    messages = (
        "it has too few items" if error["type"] == "missing" else error["msg"].removeprefix("Value error, ")
        for error in errors
    )
    raise ValueError("; or ".join(dict.fromkeys(messages)))


def plain(value: Any) -> Any:
    """The value in YAML's own types."""
    return _ANYTHING.dump_python(value, mode="json")


def is_plain(value: Any) -> bool:
    try:
        plain(value)
    except ValueError:
        return False
    return True


def as_list(text: str) -> Any:
    """Text from the command line as a list, with or without its brackets."""
    inner = text.strip()
    return parse(f"[{inner[1:-1] if inner[:1] + inner[-1:] in ('[]', '()') else inner}]", f"'{text}'")


def _readings(value: Any) -> Iterator[Any]:
    yield _with_numbers(value)
    yield value
    if isinstance(value, str):
        with suppress(UsageError):
            items = parse(value, f"'{value}'") if value.startswith("{") else as_list(value)
            yield _with_numbers(items)
            yield items


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value)
        with suppress(ValueError):
            return float(value.replace(".inf", "inf"))
    return value
