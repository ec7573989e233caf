"""Annotations for constructor arguments, which the config checks before any work starts."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Radius = Annotated[float, Field(gt=0, lt=1)]
"""A Jaccard distance under which images are neighbours."""

Side = Annotated[int, Field(ge=16, le=2048)]
Size = tuple[Side, Side]
"""Height and width in pixels."""


@dataclass(frozen=True)
class Kind:
    """Marks an argument as a registered component, which the config chooses by name."""

    name: str
