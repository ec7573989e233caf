"""Visible-infrared person re-identification with few labels or none."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from reidkit.errors import UsageError

if TYPE_CHECKING:
    from reidkit.config import Overrides
    from reidkit.inference import Model

__all__ = ["UsageError", "hookimpl", "load", "train"]
__version__ = "0.2.1"

hookimpl = pluggy.HookimplMarker("reidkit")


def load(run: str | Path, *, device: str = "auto", precision: str = "auto") -> "Model":
    """Open the trained model of a run folder, or a `model.safetensors` file."""
    # Imported here so that `import reidkit` and `reidkit --help` do not wait for torch.
    from reidkit.inference import Model
    from reidkit.utils.device import Runtime

    return Model.open(Path(run), Runtime.select(device, precision))


def train(
    config: str | Path | None, overrides: "Overrides" = (), *, output: str | Path | None = None, resume: bool = False
) -> dict[str, Any]:
    """Do what `reidkit train` does, and return the contents of results.json."""
    from reidkit import runs

    return runs.train(config, overrides, output=output, resume=resume)
