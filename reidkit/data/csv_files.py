"""CSV files as spreadsheets save them."""

import csv
import difflib
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from reidkit.errors import UsageError
from reidkit.utils.files import read_text

logger = logging.getLogger(__name__)

SEPARATORS = ",;\t|"


def read_rows(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    synonyms: Mapping[str, Sequence[str]] = {},
    *,
    quiet: bool = False,
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place in the file, and its cells by column. Unless `quiet`, other columns are named in the log.

    A column that is absent is read from the one that has a heading in its `synonyms`.
    """
    text = read_text(path)
    separator, header, end = find_header(text, required, path)
    for name in synonyms.keys() - header:
        header = [name if heading in synonyms[name] else heading for heading in header]
    _check_header(header, required, optional, f"{path}, line {end}", quiet)
    blank = dict.fromkeys([*required, *optional], "")
    for line, cells in _cells(text, separator, path):
        if line > end and any(cells):
            if any(cells[len(header) :]):
                raise UsageError(f"{path}, line {line}: the row has more cells than the header.")
            yield f"{path}, line {line}", blank | dict(zip(header, cells, strict=False))


def find_header(text: str, required: Sequence[str], path: Path) -> tuple[str, list[str], int]:
    """The separator, the headings in lower case, and the line of the first row that has the required columns."""
    for separator in SEPARATORS:
        for line, cells in _cells(text, separator, path):
            if set(required) <= set(header := [cell.lower() for cell in cells]):
                return separator, header, line
    raise UsageError(f"{path} has no header row with the columns {' and '.join(map(repr, required))}.")


def _cells(text: str, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}") from None


def _check_header(
    header: Sequence[str], required: Sequence[str], optional: Sequence[str], where: str, quiet: bool
) -> None:
    known = [*required, *optional]
    for name in known:
        if header.count(name) > 1:
            raise UsageError(f"{where}: the header has two {name} columns.")
    others = [name for name in header if name and name not in known]
    for name in set(known) - set(header):
        for near in difflib.get_close_matches(name, others, n=1, cutoff=0.8):
            raise UsageError(f"{where}: the column '{near}' would be ignored. Did you mean '{name}'?")
    if others and optional and not quiet:
        logger.info("%s: ignoring the columns %s.", where, ", ".join(others))
