"""The one place where reidkit opens a pickle."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reidkit.errors import UsageError

ENTRIES = ("state_dict", "model", "net", "main_net")
NUMPY = (
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
"""What pickles the scores that these projects save beside their weights, under NumPy 1 and 2."""


class Skipped:
    """Takes the place of a NumPy object, so that NumPy never parses a stranger's bytes."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_checkpoint(path: Path) -> tuple[str | None, dict[str, Tensor]]:
    """The entry that holds the network, if there are others beside it, and its tensors without `module.`."""
    if not path.is_file():
        raise UsageError(f"{path}: no such file.")
    stand_ins: list[Any] = [(Skipped, name) for name in NUMPY]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            # Python 2 stored a NumPy score's bytes as text. torch warns that it ignores `encoding`, but uses it.
            saved = torch.load(path, map_location="cpu", weights_only=True, encoding="latin1")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise UsageError(
                f"{path} holds a Python object, {found[1]}, and opening that could run any code. "
                "If you trust the file, save its state_dict alone with the code that wrote it."
            ) from None
        raise UsageError(f"{path} is damaged, or was not written by torch.save.") from None
    entry = next((key for key in ENTRIES if key in saved), None) if isinstance(saved, dict) else None
    state = saved[entry] if entry else saved
    if not (isinstance(state, dict) and state and all(isinstance(each, Tensor) for each in state.values())):
        raise UsageError(f"{path} holds no state_dict, either alone or under {', '.join(ENTRIES)}.")
    return entry, {str(name).removeprefix("module."): tensor for name, tensor in state.items()}
