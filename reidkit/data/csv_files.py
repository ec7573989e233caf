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
    path: Path, required: Sequence[str], optional: Sequence[str] = (), synonyms: Mapping[str, Sequence[str]] = {}
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place in the file, and its cells by column. The header is the first row with the required columns.

    A column that is absent is read from the one that has a heading in its `synonyms`.
    """
    text = read_text(path)
    try:
        for separator in SEPARATORS:
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            names = ([cell.strip().lower() for cell in cells] for cells in reader)
            header = next((row for row in names if set(required) <= set(row)), None)
            if header is None:
                continue
            for name in synonyms.keys() - header:
                header = [name if heading in synonyms[name] else heading for heading in header]
            _check_header(header, required, optional, f"{path}, line {reader.line_num}")
            blank = dict.fromkeys([*required, *optional], "")
            for raw in reader:
                cells, where = [cell.strip() for cell in raw], f"{path}, line {reader.line_num}"
                if any(cells[len(header) :]):
                    raise UsageError(f"{where}: the row has more cells than the header.")
                if any(cells):
                    yield where, blank | dict(zip(header, cells, strict=False))
            return
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}") from None
    raise UsageError(f"{path} has no header row with the columns {' and '.join(map(repr, required))}.")


def _check_header(header: Sequence[str], required: Sequence[str], optional: Sequence[str], where: str) -> None:
    known = [*required, *optional]
    for name in known:
        if header.count(name) > 1:
            raise UsageError(f"{where}: the header has two {name} columns.")
    others = [name for name in header if name and name not in known]
    for name in set(known) - set(header):
        for near in difflib.get_close_matches(name, others, n=1, cutoff=0.8):
            raise UsageError(f"{where}: the column '{near}' would be ignored. Did you mean '{name}'?")
    if others and optional:
        logger.info("%s: ignoring the columns %s.", where, ", ".join(others))
