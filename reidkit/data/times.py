"""Times as manifests and commands give them: seconds, or an ISO 8601 date and time."""

import re
from datetime import datetime, timedelta, timezone
from typing import Literal, NamedTuple

from reidkit.errors import UsageError

Clock = Literal["seconds", "local", "zoned"]
CLOCKS: dict[Clock, str] = {
    "seconds": "a number of seconds",
    "local": "a date without a time zone",
    "zoned": "a date with a time zone",
}
SECONDS = re.compile(r"[+-]?(\d{1,11}([.,]\d*)?|[.,]\d+)(e-\d+)?", re.IGNORECASE)
DATE = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ]+(\d\d?):(\d\d)(?::(\d\d)([.,]\d+)?)?"
    r" ?(Z|UTC|([+-])(\d\d)(?::?([0-5]\d))?)?)?",
    re.IGNORECASE,
)
CAUSES = {
    r"\d\d?[-/.]\d\d?[-/.]\d{2,4}\b.*": "is ambiguous, since either the day or the month may come first",
    r"\d+:\d\d.*": "has no date",
    r"\d([.,]\d+)?E\+\d+": "is a number that a spreadsheet has rounded",
    r"\d{12,}([.,]\d*)?": "is too large for seconds, and may be milliseconds",
}


class Time(NamedTuple):
    seconds: float
    """A date counts from 1970. One without a zone is read as UTC, so it is the same on every machine."""
    clock: Clock

    def on(self, clock: Clock | None, what: str) -> float:
        """Return the seconds, if they can be compared with other times, which are on `clock`. None stands for any."""
        if clock is not None and clock != self.clock:
            raise UsageError(
                f"{what} is {CLOCKS[self.clock]}, but another is {CLOCKS[clock]}, so they cannot be compared. "
                "Write all times in one way."
            )
        return self.seconds


def parse_time(text: str, what: str = "The time") -> Time:
    """Read seconds, such as 12.5, or a date, such as 2024-02-01 13:45:10+01:00. A date alone is its midnight."""
    text = text.strip()
    if SECONDS.fullmatch(text):
        return Time(float(text.replace(",", ".")), "seconds")
    if match := DATE.fullmatch(text):
        year, month, day, hour, minute, second = (int(each or 0) for each in match.groups()[:6])
        fraction, zone, sign, hours, minutes = match.groups()[6:]
        offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
        try:
            moment = datetime(year, month, day, hour, minute, second, 0, timezone(-offset if sign == "-" else offset))
        except ValueError as error:
            raise UsageError(f"{what} '{text:.40}' does not exist: {error}.") from None
        return Time(moment.timestamp() + float((fraction or "0").replace(",", ".")), "zoned" if zone else "local")
    causes = (cause for form, cause in CAUSES.items() if re.fullmatch(form, text, re.IGNORECASE))
    raise UsageError(
        f"{what} '{text:.40}' {next(causes, 'is not known')}. Give seconds, such as 12.5, or a date with the year "
        "first, such as 2024-02-01 13:45:10."
    )
