"""A CSV file that lists a user's images, with whatever is known of each."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from reidkit.data.csv_files import read_rows
from reidkit.data.layout import clean_path, spellings
from reidkit.data.records import MODALITIES, MODALITY_WORDS, UNKNOWN, Dataset, Modality, Record
from reidkit.data.spectrum import AUTO, Look, looks_of, modality_of, settled
from reidkit.data.times import Clock, Time, parse_time
from reidkit.errors import UsageError, suggest

Choice = TypeVar("Choice")

MODALITY_CELLS: dict[str, Modality] = {**MODALITY_WORDS, AUTO: "visible"}
"""A row that says auto counts as visible until its image has been judged."""
SPLIT_WORDS = {"": "train", "training": "train", **{word: word for word in ("train", "test", "query", "gallery")}}
HELD_OUT = ("test", "testing", "query", "probe", "gallery", "val", "valid", "validation", "eval")
NOT_KNOWN = ("", "-", "-1", "?", "n/a", "#n/a", "<na>", "na", "nan", "none", "null", "unknown")
PEOPLE = ("Na", "Nan")
"""These are names. Programs write a missing value as NA, NaN or nan."""
OTHER_HEADINGS = {"split": ("set", "subset", "partition")}


class Row(NamedTuple):
    path: str
    modality: Modality
    camera: str | None = None
    identity: str | None = None
    split: str = "train"
    track: str | None = None
    time: Time | None = None


def read_manifest(path: Path, root: Path, tracks: bool = True) -> list[Row]:
    """In order of path, so that sorting the sheet changes nothing. Without `tracks`, track and time are not read."""
    rows: dict[str, Row] = {}
    clock: Clock | None = None
    automatic: dict[str, str] = {}
    optional = ["camera", "identity", "split", *(("track", "time") if tracks else ())]
    for where, cells in read_rows(path, ("path", "modality"), optional, OTHER_HEADINGS):
        if not cells["path"]:
            raise UsageError(f"{where}: the row has no path.")
        places = [root / name for name in spellings(clean_path(cells["path"]))]
        if (image := next(filter(os.path.isfile, places), None)) is None:
            raise UsageError(f"{where}: the image {places[0]} does not exist. Paths start from data.root.")
        row = Row(
            Path(os.path.relpath(image, root)).as_posix(),
            _choice(cells["modality"], MODALITY_CELLS, f"{where}: the modality"),
            normal_name(cells["camera"], f"{where}: the camera"),
            normal_name(cells["identity"], f"{where}: the identity"),
            _choice(cells["split"], SPLIT_WORDS, f"{where}: the split"),
        )
        if tracks:
            time = None if cells["time"].lower() in NOT_KNOWN else parse_time(cells["time"], f"{where}: the time")
            row = row._replace(track=normal_name(cells["track"], f"{where}: the track"), time=time)
            if time:
                time.on(clock := clock or time.clock, f"{where}: the time '{cells['time']}'")
        if not cells["split"]:
            _refuse_unread_split({column: text for column, text in cells.items() if column not in optional}, where)
        if row.split != "train" and row.identity is None:
            raise UsageError(f"{where}: a {row.split} image needs an identity, or it could not be scored.")
        if rows.setdefault(row.path, row) != row:
            raise UsageError(f"{where}: {row.path} is listed again, with other values.")
        if cells["modality"].lower() == AUTO:
            automatic[row.path] = where
    if not rows:
        raise UsageError(f"{path} lists no images.")
    for name, look in _looks([rows[name] for name in automatic], root).items():
        rows[name] = rows[name]._replace(modality=modality_of(look, f"{automatic[name]}: {name}"))
    return sorted(rows.values(), key=lambda row: row.path.split("/"))


def dataset_of(rows: list[Row], root: Path) -> Dataset:
    people = _numbers(row.identity for row in rows if row.identity is not None)
    # A camera that records both modalities counts as two.
    cameras = _numbers((row.modality, row.camera) for row in rows)
    splits: dict[str, list[Record]] = {split: [] for split in SPLIT_WORDS.values()}
    for row in rows:
        identity, camera = people.get(row.identity, UNKNOWN), 1 + cameras[row.modality, row.camera]
        time = row.time.seconds if row.time else None
        splits[row.split].append(Record(row.path, identity, camera, row.modality, row.track, time))
    tested = [row for row in rows if row.split != "train"]
    if both := {row.identity for row in tested} & {row.identity for row in rows if row.split == "train"}:
        raise UsageError(
            f"The manifest has {len(both)} people in both training and test, such as '{min(map(str, both))}', so a "
            "score would be false. Give all the images of one person to one side."
        )
    names = {number: str(name) for name, number in people.items()}
    named = {1 + cameras[row.modality, row.camera]: row.camera for row in rows if row.camera is not None}
    if not splits["test"]:
        details = {"roles": "listed", "cameras": all(row.camera for row in tested)} if tested else {}
        return Dataset(root, splits["train"], splits["query"], splits["gallery"], details, names=names, cameras=named)
    visible, infrared = ([each for each in splits["test"] if each.modality == modality] for modality in MODALITIES)
    if splits["query"] or splits["gallery"] or not (visible and infrared):
        raise UsageError("The manifest's test rows must cover both modalities. Otherwise use only query and gallery.")
    return Dataset(root, splits["train"], infrared, visible, names=names, cameras=named)


def _looks(rows: Sequence[Row], root: Path) -> dict[str, Look]:
    """A person in grey says little about the light, so an unclear image follows its track, or else its camera."""
    found = zip(rows, looks_of([root / row.path for row in rows]), strict=True)
    looks = {row.path: look for row, look in found if look}
    tracks, cameras = defaultdict(list), defaultdict(list)
    for row in (row for row in rows if row.path in looks):
        cameras[row.camera].append(row.path)
        tracks[row.camera, row.track or row.path].append(row.path)
    for groups, share in ((tracks.values(), 0.5), (cameras.values(), 0.9)):
        for paths in groups:
            looks.update(zip(paths, settled([looks[path] for path in paths], share), strict=True))
    return looks


def _refuse_unread_split(cells: Mapping[str, str], where: str) -> None:
    for column, text in cells.items():
        if column != "path" and text.lower() in HELD_OUT:
            raise UsageError(
                f"{where}: the column '{column}' says '{text}', but the row has no split and would be trained on. "
                "Call that column 'split', or give the row a split."
            )


def _choice(text: str, choices: Mapping[str, Choice], what: str) -> Choice:
    if text.lower() not in choices:
        raise UsageError(f"{what} '{text:.40}' is not known. {suggest(text, filter(None, choices))}")
    return choices[text.lower()]


def normal_name(text: str, what: str) -> str | None:
    """The same name however a spreadsheet has spelt it: 007, 7 and 7.0 are one, and so are Ann and ann."""
    if re.fullmatch(r"\d[.,]\d+E\+\d+", text, re.IGNORECASE):
        raise UsageError(f"{what} '{text}' is a number that a spreadsheet has rounded. Format its column as text.")
    name = " ".join(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").casefold().split())
    if number := re.fullmatch(r"(-?)0*(\d+?)([.,]00?)?", name):
        name = number[1] + number[2]
    return None if name in NOT_KNOWN and text not in PEOPLE else name


def _numbers(names: Iterable[Hashable]) -> dict[Hashable, int]:
    return {name: number for number, name in enumerate(dict.fromkeys(names))}
