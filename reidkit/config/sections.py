"""The keys that belong to a run, not to a component. They survive a change of component."""

from dataclasses import dataclass, fields, make_dataclass
from pathlib import Path
from typing import Any, Literal

from reidkit.models import Architecture
from reidkit.models.weights import Weights
from reidkit.options import Count, Natural, Positive, Size
from reidkit.utils import formats
from reidkit.utils.device import Precision
from reidkit.utils.extras import import_extra


@dataclass(frozen=True)
class RunKeys:
    format: int = formats.CONFIG.version
    device: str = "auto"
    precision: Precision = "auto"
    memory: Positive | None = None
    """The GB that training may take on its device. By default all that is free on a GPU, and no limit on a CPU."""
    seed: Natural = 0

    def __post_init__(self) -> None:
        if self.format != formats.CONFIG.version:
            raise ValueError("format is the version of a stored config, and cannot be overridden.")


@dataclass(frozen=True)
class DataKeys:
    size: Size | None = None
    """For every stage. By default each has its own."""


@dataclass(frozen=True)
class WeightKeys:
    weights: Weights = "imagenet"
    backbone_defaults: bool = True
    """Whether the backbone's own pooling and optimiser, if it brings any, replace those of a packaged recipe."""

    def __post_init__(self) -> None:
        if isinstance(self.weights, Path) and not self.weights.is_file():
            raise ValueError(f"weights must be imagenet, none or a safetensors file. There is no {self.weights}.")


ArchitectureKeys: Any = make_dataclass(
    "ArchitectureKeys",
    [(field.name, field.type | None, None) for field in fields(Architecture)],  # type: ignore[operator]
)
"""Architecture options for every stage. By default each has its own."""


@dataclass(frozen=True)
class Length:
    """By default, the procedure's own."""

    epochs: Natural | None = None
    steps: Count | None = None


@dataclass(frozen=True)
class TrainKeys(Length):
    evaluate_every: Natural = 1
    """Epochs between test scores in the log, 0 for none. They are for reading only, and choose nothing."""
    compile: Literal["auto"] | bool = "auto"
    cuda_graph: bool = True
    report: bool = True
    tensorboard: bool = False

    def __post_init__(self) -> None:
        if self.tensorboard:
            import_extra("tensorboard", "tensorboard")


@dataclass(frozen=True)
class EvaluationKeys:
    rerank: bool = False
