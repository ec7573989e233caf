"""Visible-infrared person re-identification with few labels or none."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from reidkit.errors import UsageError
from reidkit.registry import PluginFiles, plugin_files
from reidkit.utils.openmp import spin_briefly

if TYPE_CHECKING:
    from reidkit.config import Overrides
    from reidkit.inference import Model

__all__ = ["UsageError", "hookimpl", "load", "plugin_files", "train"]
__version__ = "0.3.0"

hookimpl = pluggy.HookimplMarker("reidkit")
spin_briefly()


def load(run: str | Path, *, device: str = "auto", precision: str = "auto", plugins: PluginFiles = ()) -> "Model":
    """Open the trained model of a run folder, or a `model.safetensors` file.

    `plugins` are Python files, for a model whose backbone one of them registers.
    """
    # Imported here so that `import reidkit` and `reidkit --help` do not wait for torch.
    from reidkit.inference import Model
    from reidkit.utils.device import Runtime

    with plugin_files(plugins):
        return Model.open(Path(run), Runtime.select(device, precision))


def train(
    config: str | Path | None,
    overrides: "Overrides" = (),
    *,
    output: str | Path | None = None,
    resume: bool = False,
    plugins: PluginFiles = (),
) -> dict[str, Any]:
    """Do what `reidkit train` does, and return the contents of results.json. `plugins` are as `--plugin`."""
    from reidkit import runs

    with plugin_files(plugins):
        return runs.train(config, overrides, output=output, resume=resume)
