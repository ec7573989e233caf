"""Progress bars, shown only on a terminal."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

# rich draws from the global random generator as it loads, so it is imported at first use.
if TYPE_CHECKING:
    from rich.console import Console


def is_main_process() -> bool:
    """Under torchrun, the others keep quiet."""
    return os.environ.get("RANK", "0") == "0" or "MASTER_ADDR" not in os.environ


@functools.cache
def console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(description: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "left"
    shown = console().is_terminal and is_main_process()
    # The long window lets the estimate include the work between epochs.
    with Progress(*columns, console=console(), transient=True, disable=not shown, speed_estimate_period=3600) as bars:
        task = bars.add_task(description, total=total, completed=completed)
        yield lambda amount: bars.advance(task, amount)
