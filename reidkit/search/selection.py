"""Choosing a gallery's images by what is known of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from reidkit.data.manifest import normal_name
from reidkit.data.times import Clock, Time, parse_time
from reidkit.errors import UsageError
from reidkit.utils.catalogue import hashed

Names = str | int | Iterable[str | int]
Moment = float | str | datetime | Time


@dataclass(frozen=True)
class Filter:
    """The images that meet all of these conditions. Each of the first three is one name, or several to choose among.

    A time is seconds, a date with the year first, or a datetime. An image without one is neither before nor after.
    """

    camera: Names | None = None
    track: Names | None = None
    name: Names | None = None
    after: Moment | None = None
    """An image at exactly this time is included."""
    before: Moment | None = None
    """An image at exactly this time is not included."""

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def names(self) -> dict[str, list[int]]:
        """Return the allowed numbers for each of the catalogue's columns that has a condition."""
        given = {"camera": self.camera, "track": self.track, "name": self.name}
        return {
            column: [hashed(name) for each in several(names) if (name := as_name(each, column))]
            for column, names in given.items()
            if names is not None
        }

    def period(self, clock: Clock | None) -> tuple[float, float] | None:
        """Return the first and last second on the index's clock, if time matters."""
        if self.after is None and self.before is None:
            return None
        if clock is None:
            raise UsageError("No image in this index has a time. A manifest's column 'time' gives them.")
        start, stop = (
            limit if (time := as_time(moment)) is None else time.on(clock, f"The time '{moment}'")
            for moment, limit in ((self.after, -np.inf), (self.before, np.inf))
        )
        if start >= stop:
            raise UsageError(f"No time is both after {self.after} and before {self.before}.")
        return start, stop

    def sql(self, clock: Clock | None) -> tuple[str, list[object]]:
        """Return the same conditions for the catalogue, with their values."""
        terms = [f"{column} IN ({', '.join(map(str, keys))})" for column, keys in self.names().items()]
        period = self.period(clock)
        return " AND ".join([*terms, "time >= ? AND time < ?" if period else "1"]), [*(period or ())]


def several(names: Names) -> list[str | int]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def as_name(value: object, what: str) -> str | None:
    """Spelt as a manifest's names are, so that Gate and gate, or 007 and 7, are one."""
    return None if value is None else normal_name(str(value).strip(), f"The {what}")


def as_time(value: Moment | None) -> Time | None:
    return value if value is None or isinstance(value, Time) else parse_time(str(value))
