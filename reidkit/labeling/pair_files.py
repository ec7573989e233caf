"""A user's answers about pairs of images, as a CSV file."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from reidkit.data.csv_files import read_rows
from reidkit.data.layout import clean_path
from reidkit.errors import UsageError, suggest

ANSWERS = ("same", "different", "junk")


class Pair(NamedTuple):
    first: str
    second: str
    """Under the answer junk, which is about the first image alone, this repeats `first`."""
    answer: str
    where: str
    """The file and line, for messages."""


def read_pairs(path: Path) -> Iterator[Pair]:
    """The rows that have an answer."""
    for where, row in read_rows(path, ("first", "second", "answer")):
        if not (answer := row["answer"].lower()):
            continue
        if answer not in ANSWERS:
            raise UsageError(f"{where}: the answer '{row['answer']:.40}' is not known. {suggest(answer, ANSWERS)}")
        first, second = row["first"], row["first" if answer == "junk" else "second"]
        if not (first and second):
            raise UsageError(f"{where}: the row has no {'second' if first else 'first'} path.")
        yield Pair(clean_path(first), clean_path(second), answer, where)
