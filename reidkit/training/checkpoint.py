"""A stage's state on disk."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.optim import scaling
from reidkit.utils import formats
from reidkit.utils.distributed import current_world
from reidkit.utils.files import read_tensors, write_tensors


@dataclass
class Position:
    """How far a stage has come."""

    epochs: int = 0
    finished: bool = False
    log: list[dict[str, Any]] = field(default_factory=list)
    """Kept with the weights, so that the log can neither run ahead of them nor repeat an epoch."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    fingerprint: str
    """This identifies the data that the stage trains on."""

    def save(self, state: Mapping[str, Tensor], position: Position) -> None:
        if current_world().is_main:
            write_tensors(
                self.path, state, {"data": self.fingerprint, "position": asdict(position)}, formats.CHECKPOINT
            )

    def restore(self, state: Mapping[str, Tensor]) -> Position | None:
        """Copy the stored values into `state`, if there are any."""
        world = current_world()
        if (position := world.on_main(lambda: self._read_into(state))) is None:
            return None
        world.broadcast_(state.values())
        return Position(**position)

    @torch.no_grad()
    def _read_into(self, state: Mapping[str, Tensor]) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        stored, description = read_tensors(self.path, formats.CHECKPOINT)
        if description.get("data") != self.fingerprint:
            raise UsageError(f"The data set has changed since {self.path} was written, so the run cannot resume.")
        # Only float16 has a loss scale, and `precision=auto` may mean another on the device that resumes.
        optional = {name for name in state.keys() ^ stored.keys() if scaling.PREFIX in name}
        state, stored = ({name: each[name] for name in each if name not in optional} for each in (state, stored))
        stored = {name: _trimmed(each, state.get(name, each).shape) for name, each in stored.items()}
        shapes = [{(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (state, stored)]
        if differing := shapes[0] ^ shapes[1]:
            raise UsageError(f"{self.path} does not fit this stage: it differs in {min(differing)[0]}.")
        for name, tensor in state.items():
            tensor.copy_(stored[name])
        return description["position"]


def _trimmed(stored: Tensor, shape: torch.Size) -> Tensor:
    """Drop rows that hold nothing, from a memory that was written with room for more clusters than it has now."""
    if stored.shape == shape or stored.ndim != len(shape):
        return stored
    kept = stored[tuple(map(slice, shape))]
    whole, part = (int(((each != 0) & (each != -1)).sum()) for each in (stored, kept))
    return kept if whole == part else stored
