"""A detector's or a tracker's boxes, in MOT, COCO or YOLO form."""

import hashlib
import json
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from reidkit.data.layout import clean_path, is_hidden
from reidkit.errors import UsageError
from reidkit.utils.files import read_text

NO_TRACK = -1
ANY_CLASS = -1
PEOPLE = ("person", "people", "pedestrian", "human")
TRACK_KEYS = ("track_id", "instance_id")

Line = tuple[float, float, float, float, float, float, float, bool]
"""Frame, track, left, top, width, height, class, and whether the file says to ignore it."""


@dataclass
class Boxes:
    rows: np.ndarray
    """(N, 6) in order of frame: the frame from 1, the track, and the left, top, right and bottom edges from 0."""
    dropped: Counter[str]
    relative: bool = False
    """Whether the edges are shares of the frame's sides, not pixels."""
    sizes: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The width and height that the file states for a frame."""

    @property
    def last_frame(self) -> int:
        return int(self.rows[-1, 0])

    def digest(self) -> str:
        return hashlib.sha256(self.rows.tobytes()).hexdigest()[:16]

    def of_frame(self, number: int, size: tuple[int, int]) -> list[list[float]]:
        """Return the track and the four edges in pixels of each box of a frame that has this width and height."""
        if (stated := self.sizes.get(number, size)) != size:
            raise UsageError(
                f"The boxes of frame {number} are for a picture of {stated[0]} x {stated[1]}, but the frame is "
                f"{size[0]} x {size[1]}, once it is upright."
            )
        start, stop = self.rows[:, 0].searchsorted((number, number + 1))
        rows = self.rows[start:stop, 1:]
        return (rows * (1, *size, *size) if self.relative else rows).tolist()


@dataclass(frozen=True)
class BoxReader:
    source: Path
    names: Sequence[str] | None
    """The frames' file names in order, or None for a video."""
    first_frame: int = 1
    category: int | None = None

    def read(self, path: Path) -> Boxes:
        """A folder is YOLO's, a .json file is COCO's, and any other file is MOT's."""
        if path.is_dir():
            return self._yolo(path)
        return self._coco(path) if path.suffix.lower() == ".json" else self._mot(path)

    def _mot(self, path: Path) -> Boxes:
        def lines() -> Iterator[Line]:
            for where, cells in _numbers(path):
                if len(cells) < 6 or (0 < max(cells[4:6]) < 1 and max(cells[2:4]) <= 1):
                    raise UsageError(
                        f"{where}: a MOT line is frame, id, left, top, width and height, in pixels. For YOLO's boxes, "
                        "name the folder of their files."
                    )
                frame, track, left, top, width, height = cells[:6]
                # Only the lines of nine fields have a class. Those of ten have a place in the world there.
                kind = cells[7] if len(cells) == 9 else ANY_CLASS
                # MOT counts pixels from 1, and a confidence of 0 marks a box that is to be ignored.
                yield self._counted(frame, where), track, left - 1, top - 1, width, height, kind, cells[6:7] == [0]

        table = _table(lines())
        # MOT's pedestrian is 1. A file with a class 0 holds a detector's own numbers, where that is the person.
        return self._chosen(table, [0 if (table[:, 6] == 0).any() else 1], path)

    def _coco(self, path: Path) -> Boxes:
        try:
            data = json.loads(read_text(path))
            if isinstance(data, list):  # A results file, which has only the images' ids to go by.
                images = [{"id": each} for each in {each["image_id"] for each in data}]
                data = {"images": images, "annotations": data}
            if len({image.get("video_id") for image in data["images"]}) > 1:
                raise UsageError(f"{path} holds the boxes of several videos. Give each video a file of its own.")
            places = self._places(lambda name: name)
            frames = {image["id"]: self._coco_frame(image, places, path) for image in data["images"]}
            if len(set(frames.values())) < len(frames):
                raise UsageError(f"{path} has several images for one frame. Give each video a file of its own.")
            table = _table(_coco_line(each, frames[each["image_id"]]) for each in data["annotations"])
            kinds = {each["id"]: each["name"].lower() for each in data.get("categories", [])} or {1: "person"}
            sized = (each for each in data["images"] if each.get("width") and each.get("height"))
            sizes = {frames[each["id"]]: (int(each["width"]), int(each["height"])) for each in sized}
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise UsageError(f"{path} is not a COCO file of boxes: {type(error).__name__}: {error}") from None
        boxes = self._chosen(table, [kind for kind, name in kinds.items() if name in PEOPLE], path)
        boxes.sizes = sizes
        return boxes

    def _coco_frame(self, image: dict[str, Any], places: dict[str, int], path: Path) -> int:
        name = PurePosixPath(clean_path(image.get("file_name", "")))
        if self.names is not None and name.name:
            return self._place(name.name, places, path)
        number = image.get("frame_id", _split(name.stem)[1] if name.name else image["id"])
        if number is None:
            raise UsageError(f"{path}: the image {name} has no frame_id, and its name ends in no frame number.")
        return self._counted(number, str(path))

    def _yolo(self, folder: Path) -> Boxes:
        def lines() -> Iterator[Line]:
            for file, frame in self._yolo_files(folder):
                for where, cells in _numbers(file):
                    if not 5 <= len(cells) <= 7 or max(cells[1:5]) > 1.5:
                        raise UsageError(
                            f"{where}: a YOLO line is the class, then the centre's x and y, the width and the height "
                            "as shares of the frame, then perhaps a confidence and a track."
                        )
                    kind, x, y, width, height, *rest = cells
                    lengths.add(len(cells))
                    # A sixth field is a confidence or a track. It is marked as negative until that is known.
                    track = NO_TRACK if not rest else rest[1] if len(rest) == 2 else -2 - rest[0]
                    yield frame, track, x - width / 2, y - height / 2, width, height, kind, False

        lengths: set[int] = set()
        table = _table(lines())
        sixth = table[:, 1] < NO_TRACK
        values = -2 - table[sixth, 1]
        tracked = 7 not in lengths and (values % 1 == 0).all() and (values > 1).any()
        table[sixth, 1] = values if tracked else NO_TRACK
        boxes = self._chosen(table, [0], folder)
        boxes.relative = True
        return boxes

    def _yolo_files(self, folder: Path) -> list[tuple[Path, int]]:
        files = sorted(file for file in folder.glob("*.txt") if file.name != "classes.txt" and not is_hidden(file.name))
        if self.names is not None:
            places = self._places(lambda name: Path(name).stem)
            return [(file, self._place(file.stem, places, folder)) for file in files]
        # One folder may hold the files of several videos.
        for prefix in (f"{self.source.stem}_", "frame_", "frame", ""):
            numbered = ((file, *_split(file.stem)) for file in files)
            if own := [(file, number) for file, start, number in numbered if start == prefix and number is not None]:
                return [(file, self._counted(number, str(file))) for file, number in own]
        raise UsageError(f"{folder} has no YOLO files for this video, such as {self.source.stem}_1.txt or frame_1.txt.")

    def _places(self, key: Any) -> dict[str, int]:
        return {key(name): number for number, name in enumerate(self.names or (), start=1)}

    def _place(self, name: str, places: dict[str, int], path: Path) -> int:
        if name not in places:
            raise UsageError(f"{path} has boxes for '{name}', which is not a frame in {self.source}.")
        return places[name]

    def _counted(self, frame: float, where: str) -> int:
        if frame < self.first_frame or frame % 1:
            raise UsageError(
                f"{where}: there is no frame {frame:g}, since frames are counted from {self.first_frame}. If these "
                "boxes count from 0, add --first-frame 0."
            )
        return int(frame) - self.first_frame + 1

    def _chosen(self, table: np.ndarray, people: Sequence[int], path: Path) -> Boxes:
        if not np.isfinite(table).all() or (table[:, 1] % 1).any():
            raise UsageError(f"{path} has a box that is not finite, or a track that is not a whole number.")
        wanted = np.isin(table[:, 6], [ANY_CLASS, *(people if self.category is None else [self.category])])
        ignored = table[:, 7] == 1
        rows = table[wanted & ~ignored, :6]
        if not len(rows):
            kinds = ", ".join(f"{kind:g}" for kind in np.unique(table[~ignored, 6])[:20])
            advice = f" Its classes are {kinds}: name the people's in --class." if kinds else ""
            raise UsageError(f"{path} has no boxes of people, other than any that it marks as ignored.{advice}")
        rows[:, 1] = rows[:, 1].clip(NO_TRACK)
        rows[:, 4:] += rows[:, 2:4]
        # By columns, so that a frame's boxes are found without a copy of the frame numbers.
        rows = np.asfortranarray(rows[np.lexsort((rows[:, 1], rows[:, 0]))])
        if (twice := (rows[1:, :2] == rows[:-1, :2]).all(axis=1) & (rows[1:, 1] != NO_TRACK)).any():
            frame, track = rows[twice.argmax(), :2]
            raise UsageError(f"{path}: track {track:.0f} has two boxes in frame {frame:.0f}. For no track, write -1.")
        dropped = {"marked as ignored": int(ignored.sum()), "of another class": int((~wanted & ~ignored).sum())}
        return Boxes(rows, Counter(dropped))


def _coco_line(annotation: dict[str, Any], frame: int) -> Line:
    # COCO has no tracks. These are the keys that its video extensions and annotation tools add.
    fields = {**annotation.get("attributes", {}), **annotation}
    track = next((fields[key] for key in TRACK_KEYS if fields.get(key) is not None), NO_TRACK)
    left, top, width, height = annotation["bbox"]
    ignored = bool(fields.get("iscrowd") or fields.get("ignore"))
    return frame, float(track), left, top, width, height, annotation.get("category_id", ANY_CLASS), ignored


def _table(lines: Iterable[Line]) -> np.ndarray:
    values = array("d")
    for line in lines:
        values.extend(line)
    return np.array(values).reshape(-1, 8)


def _numbers(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Each line's place and numbers. A first line of headings is passed over."""
    if not path.is_file():
        raise UsageError(f"{path}: no such file or folder.")
    name = str(path)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, start=1):
            if line.isspace() or line.startswith("#") or (number == 1 and line.lower().startswith("frame")):
                continue
            try:
                cells = list(map(float, line.replace(",", " ").split()))
            except ValueError:
                cells = [math.nan]
            if not math.isfinite(sum(cells)):
                raise UsageError(f"{name}, line {number}: expected finite numbers, found {line.strip()!r:.80}.")
            yield f"{name}, line {number}", cells


def _split(stem: str) -> tuple[str, int | None]:
    """What comes before the number that ends a name, and that number."""
    match = re.fullmatch(r"(.*?)([0-9]+)", stem)
    return (match[1], int(match[2])) if match else (stem, None)
