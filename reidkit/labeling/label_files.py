"""Labels as a CSV file, which a spreadsheet can open, edit and save."""

import csv
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from reidkit.data import MODALITIES, Dataset, Modality
from reidkit.data.csv_files import SEPARATORS, read_rows
from reidkit.data.layout import clean_path
from reidkit.errors import UsageError
from reidkit.utils import formats
from reidkit.utils.files import write_text


def write_labels(path: Path, dataset: Dataset, labels: Mapping[Modality, Tensor], links: Tensor | None = None) -> None:
    """One row for each training image, with -1 where it has no label. `links` is what `Method.links` returns."""
    write_text(path, _as_csv(dataset, labels, links))


def labels_digest(dataset: Dataset, labels: Mapping[Modality, Tensor], links: Tensor | None = None) -> str:
    """The `file_digest` of what `write_labels` writes, by which an edit can be told later."""
    return hashlib.sha256(_as_csv(dataset, labels, links).encode()).hexdigest()[:16]


def _as_csv(dataset: Dataset, labels: Mapping[Modality, Tensor], links: Tensor | None) -> str:
    text = io.StringIO()
    # A spreadsheet may split at another separator, and reads UTF-8 as such only after a byte order mark.
    names = "".join(record.path for record in dataset.train)
    text.write("" if names.isascii() else "\N{BYTE ORDER MARK}")
    writer = csv.writer(text, quoting=csv.QUOTE_ALL if set(SEPARATORS) & set(names) else csv.QUOTE_MINIMAL)
    writer.writerow(["path", "modality", "label", "format", "link"])
    for modality in MODALITIES:
        records = dataset.training(modality)
        values = labels[modality].tolist() if modality in labels else [-1] * len(records)
        linked = links.tolist() if modality == "infrared" and links is not None else [""] * len(records)
        for record, label, link in zip(records, values, linked, strict=True):
            # A spreadsheet would run a cell that starts like a formula.
            name = record.path if record.path[0].isalnum() else f"./{record.path}"
            writer.writerow([name, modality, label, formats.LABELS.version, link])
    return text.getvalue()


def read_labels(path: Path) -> dict[str, int]:
    """Each image's label. A blank or negative one becomes -1."""
    return _column(_rows(path), "label")


def read_links(path: Path) -> dict[str, int]:
    """Each image's linked visible label, or -1.

    Where a file has neither of the columns `link` and `format`, one label means one person in both modalities.
    """
    rows = list(_rows(path))
    return _column(rows, "link" if any("link" in row for _, row in rows) else "label")


def _rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    for where, row in read_rows(path, ("path", "label")):
        if row.get("format"):
            formats.LABELS.migrate(row, _whole_number(row["format"], f"{where}: the format"), where)
        if not row["path"]:
            raise UsageError(f"{where}: the row has no path.")
        yield where, row


def _column(rows: Iterable[tuple[str, dict[str, str]]], name: str) -> dict[str, int]:
    values: dict[str, int] = {}
    for where, row in rows:
        image, value = clean_path(row["path"]), max(-1, _whole_number(row.get(name) or "-1", f"{where}: the {name}"))
        if values.setdefault(image, value) != value:
            raise UsageError(f"{where}: {image} is listed again, with another {name}.")
    return values


def _whole_number(text: str, what: str) -> int:
    # A spreadsheet may add decimal zeros. Three of them could be a thousand, so they are refused.
    match = re.fullmatch(r"([+-]?\d{1,18})([.,]00?)?", text.replace("\N{MINUS SIGN}", "-"))
    if not match:
        raise UsageError(f"{what} '{text:.40}' is not a plain whole number.")
    return int(match[1])
