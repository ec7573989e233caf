"""Progress bars, shown only on a terminal."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

# rich draws from the global random generator as it loads, so it is imported at first use.
if TYPE_CHECKING:
    from rich.console import Console


@functools.cache
def console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(description: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "left"
    # The long window lets the estimate include the work between epochs.
    with Progress(
        *columns, console=console(), transient=True, disable=not console().is_terminal, speed_estimate_period=3600
    ) as bars:
        task = bars.add_task(description, total=total, completed=completed)
        yield lambda amount: bars.advance(task, amount)
