"""The log, again for TensorBoard."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class TensorBoardLog:
    """It starts afresh from the stages' logs, so a resumed run repeats no point."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.written = folder, Counter[str]()

    def record(self, stage: str, log: Sequence[Mapping[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if stage not in self.written:
            for events in (self.folder / stage).glob("events.out.tfevents.*"):
                events.unlink()
        epochs = [entry for entry in log if "epoch" in entry]
        with SummaryWriter(self.folder / stage) as writer:
            for entry in epochs[self.written[stage] :]:
                for name, value in entry.items():
                    if name != "epoch" and isinstance(value, int | float):
                        writer.add_scalar(name, value, entry["epoch"])
        self.written[stage] = len(epochs)
