"""Cutting a clip's crops, with a journal from which a stopped run goes on."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from reidkit.data.cropping.boxes import NO_TRACK, Boxes
from reidkit.data.cropping.frames import Frame, FrameFolder, Position, Video
from reidkit.data.inputs import pixel_box
from reidkit.data.spectrum import Look, look_of
from reidkit.errors import UsageError
from reidkit.utils.progress import progress

JOURNAL = ".journal"
SAVE_SECONDS = 1.0
SPARE_FRAMES = 2
"""Decoders differ by this many at the end of a video."""
THUMBNAIL = (6, 12)
CHANGE = 0.08
"""A crop is new if its thumbnail differs from the last one kept by this share of its own contrast."""
REMEMBERED_FRAMES = 1000


class Crop(NamedTuple):
    name: str
    frame: int
    track: int
    seconds: float | None
    look: Look
    """Of its whole frame."""


class Seen(NamedTuple):
    """When a track was last looked at, and what had been kept of it. All boxes without a track share one."""

    frame: int
    slot: int
    thumbnails: list[str]


@dataclass
class Cutter:
    folder: Path
    boxes: Boxes
    interval: float
    min_size: tuple[int, int]
    position: Position = field(default_factory=Position)
    crops: list[Crop] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    seen: dict[int, Seen] = field(default_factory=dict)
    saved: int = 0
    """How many of the crops the journal has."""

    def run(self, source: Video | FrameFolder) -> None:
        """Cut from where the journal ends to the last frame that has a box."""
        self._recover()
        last, wanted, due = self.boxes.last_frame, set(self.boxes.rows[:, 0].tolist()), monotonic() + SAVE_SECONDS
        if source.names is not None:
            _require_frames(len(source.names), last, source.path)
        if self.position.number < last:
            frames, shown = source.frames(self.position, wanted.__contains__), self.position.number
            with closing(frames), progress("cropping", last, shown) as advance:
                for frame in frames:
                    if frame.position.number in wanted:
                        self._cut(frame)
                    self.position = frame.position
                    if self.position.number == last:
                        break
                    if monotonic() >= due:
                        self._save()
                        advance(self.position.number - shown)
                        due, shown = monotonic() + SAVE_SECONDS, self.position.number
            self._save()
        _require_frames(self.position.number + SPARE_FRAMES, last, source.path, self.position.number)
        self.dropped["after the last frame"] = int((self.boxes.rows[:, 0] > self.position.number).sum())

    def _cut(self, frame: Frame) -> None:
        number, seconds, _ = frame.position
        # All tracks share one grid of times, so that few frames have to be converted.
        slot = math.floor(seconds / self.interval + 1e-6) if seconds is not None and self.interval else number
        due = defaultdict(list)
        for place, track, box in self._usable(frame):
            if track in self.seen and self.seen[track].slot == slot:
                self.dropped["thinned out"] += 1
            else:
                due[track].append((place, box))
        if not due:
            return
        picture = frame.picture()
        look = look_of(picture)
        for track, boxes in due.items():
            known = track in self.seen and number - self.seen[track].frame <= REMEMBERED_FRAMES and self.interval
            earlier, thumbnails = self.seen[track].thumbnails if known else [], []
            for place, box in boxes:
                image = picture.crop(box)
                thumbnail = image.resize(THUMBNAIL, Image.Resampling.BOX, reducing_gap=1).convert("L").tobytes().hex()
                twin = next((each for each in earlier if _alike(thumbnail, each)), None)
                thumbnails.append(twin or thumbnail)
                if twin:
                    self.dropped["thinned out"] += 1
                    continue
                name = f"{number:07d}_{f'box{place}' if track == NO_TRACK else track}.jpg"
                image.save(self.folder / name, quality=95)
                self.crops.append(Crop(name, number, track, seconds, look))
            self.seen[track] = Seen(number, slot, thumbnails)

    def _usable(self, frame: Frame) -> Iterator[tuple[int, int, tuple[int, int, int, int]]]:
        for place, (track, *edges) in enumerate(self.boxes.of_frame(frame.position.number, frame.size)):
            left, top, right, bottom = box = pixel_box(edges, frame.size)
            if right <= left or bottom <= top:
                self.dropped["empty or outside the frame"] += 1
            elif bottom - top < self.min_size[0] or right - left < self.min_size[1]:
                self.dropped["too small"] += 1
            else:
                yield place, int(track), box

    def _save(self) -> None:
        """A line is added only after its crops are whole. Whatever came later is cut again."""
        oldest = self.position.number - REMEMBERED_FRAMES
        self.seen = {track: seen for track, seen in self.seen.items() if seen.frame >= oldest}
        line = [self.position, self.dropped, list(self.seen.items()), self.crops[self.saved :]]
        with (self.folder / JOURNAL).open("a", encoding="ascii", newline="") as file:
            file.write(json.dumps(line) + "\n")
        self.saved = len(self.crops)

    def _recover(self) -> None:
        with (self.folder / JOURNAL).open("a+b") as file:
            file.seek(0)
            length = 0
            for text in file:
                if not (line := _whole(text)):
                    break
                position, dropped, seen, crops = line
                self.position, self.dropped = Position(*position), Counter(dropped)
                self.seen = {track: Seen(*each) for track, each in seen}
                self.crops += [Crop(*each) for each in crops]
                length += len(text)
            file.truncate(length)
        self.saved = len(self.crops)


def _whole(line: bytes) -> Any:
    try:
        return line.endswith(b"\n") and json.loads(line)
    except ValueError:
        return None


def _alike(thumbnail: str, other: str) -> bool:
    new, old = (np.frombuffer(bytes.fromhex(each), np.uint8).astype(np.float32) for each in (thumbnail, other))
    change, contrast = new - old, new - new.sum() / len(new)
    return bool(change @ change <= CHANGE**2 * (contrast @ contrast) + len(new))


def _require_frames(allowed: int, last: int, source: Path, count: int | None = None) -> None:
    if last > allowed:
        raise UsageError(
            f"The boxes go on to frame {last:,}, but {source} has {allowed if count is None else count:,} frames. "
            "They are for another recording, or for a copy at another frame rate, or this one is cut short."
        )
