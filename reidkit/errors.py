"""The error that a user can put right."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input or settings. The message names the cause, so the command line prints it without a traceback."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid name, then all of them."""
    names = sorted(valid)
    if not names:
        return "There are none to choose from."
    nearest = difflib.get_close_matches(wrong.lower(), names, n=1, cutoff=0.5)
    return (f"Did you mean '{nearest[0]}'? " if nearest else "") + f"Choose from: {', '.join(names)}."
