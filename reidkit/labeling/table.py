"""Labels as a CSV file, which a spreadsheet can open, edit and save."""

import csv
import io
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path

from torch import Tensor

from reidkit.data import MODALITIES, Dataset, Modality
from reidkit.data.layout import clean_path
from reidkit.errors import UsageError
from reidkit.files import FORMAT, check_format, read_text, write_text


def write_labels(path: Path, dataset: Dataset, labels: Mapping[Modality, Tensor]) -> None:
    """One row for each training image, with -1 where it has no label."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["path", "modality", "label", "format"])
    for modality in MODALITIES:
        records = dataset.training(modality)
        values = labels[modality].tolist() if modality in labels else [-1] * len(records)
        for record, label in zip(records, values, strict=True):
            # A spreadsheet would run a cell that starts like a formula.
            name = record.path if record.path[0].isalnum() else f"./{record.path}"
            writer.writerow([name, modality, label, FORMAT])
    write_text(path, text.getvalue())


def read_labels(path: Path) -> dict[str, int]:
    """Each image's label. Labels may be numbers or names; a blank or negative one becomes -1."""
    numbers: dict[Decimal | str, int] = {}
    labels: dict[str, int] = {}
    for line, row in _rows(path):
        if row.get("format"):
            check_format(_parse(row["format"]), path)
        if not row["path"]:
            raise UsageError(f"{path}, line {line}: the row has no path.")
        image, name = clean_path(row["path"]), _parse(row["label"])
        left_out = name < 0 if isinstance(name, Decimal) else not name
        label = -1 if left_out else numbers.setdefault(name, len(numbers))
        if labels.setdefault(image, label) != label:
            raise UsageError(f"{path}, line {line}: {image} is listed again, with another label.")
    return labels


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    text = read_text(path)
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            names = ([cell.strip().lower() for cell in cells] for cells in reader)
            header = next((row for row in names if {"path", "label"} <= set(row)), None)
            if header is None:
                continue
            if header.count("path") > 1 or header.count("label") > 1:
                raise UsageError(f"{path}, line {reader.line_num}: the header has two path or label columns.")
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                if any(cells[len(header) :]):
                    raise UsageError(f"{path}, line {reader.line_num}: the row has more cells than the header.")
                if any(cells):
                    yield reader.line_num, dict(zip(header, cells + [""] * len(header), strict=False))
            return
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}") from None
    raise UsageError(f"{path} has no header row with the columns 'path' and 'label'.")


def _parse(label: str) -> Decimal | str:
    """A number in any of a spreadsheet's spellings, so that 7, 07, 7.0 and 7,0 are one label. Else the text."""
    try:
        number = Decimal(label.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except InvalidOperation:
        return label
    if number.is_nan():
        return ""
    return number.to_integral_value() if number == number.to_integral_value() else number
