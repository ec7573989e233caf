"""The frames of a video or a folder, one at a time and upright."""

import configparser
import hashlib
import re
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from reidkit.data.contrast import stretch
from reidkit.data.formats import read_image
from reidkit.data.layout import image_names
from reidkit.data.records import digest_of
from reidkit.errors import UsageError
from reidkit.utils.extras import import_extra
from reidkit.utils.files import file_digest

INDEXED = {"mp4", "matroska"}
"""The containers in which a seek lands where it is asked to."""
SAMPLED_BYTES = 2**18


class Position(NamedTuple):
    number: int = 0
    """From 1, in the order of display."""
    seconds: float | None = None
    """Since the first frame."""
    stamp: int | None = None
    """The video's own presentation timestamp."""


class Frame(NamedTuple):
    position: Position
    size: tuple[int, int]
    picture: Callable[[], Image.Image]
    """Most frames give no crop, and converting one costs about as much as decoding it."""


class FrameFolder:
    """Image files in natural order, so that 9.jpg comes before 10.jpg."""

    def __init__(self, folder: Path, fps: float | None) -> None:
        self.path, self.names = folder, sorted(image_names(folder), key=_natural)
        if not self.names:
            raise UsageError(f"{folder} holds no frames. Name the folder that the image files are directly in.")
        self.fps = fps or _mot_rate(folder.resolve().parent / "seqinfo.ini")

    def digest(self) -> str:
        sizes = ((name, (self.path / name).stat().st_size) for name in self.names)
        return digest_of([file_digest(self.path / self.names[0]), *sizes])

    def frames(self, after: Position, wanted: Callable[[int], bool]) -> Generator[Frame, None, None]:
        for number, name in enumerate(self.names[after.number :], start=after.number + 1):
            position = Position(number, (number - 1) / self.fps if self.fps else None)
            image = read_image(self.path / name) if wanted(number) else Image.new("RGB", (0, 0))
            yield Frame(position, image.size, image.copy)


class Video:
    """A file's main video stream. Times are its own timestamps, so its rate may vary, unless `fps` is given."""

    names = None

    def __init__(self, path: Path, fps: float | None) -> None:
        if not path.is_file():
            raise UsageError(f"{path}: no such file or folder.")
        av = import_extra("av", "av, which is reidkit's extra video")
        self.path, self.fps, self.reformatter = path, fps, av.video.reformatter.VideoReformatter()

    def digest(self) -> str:
        """Of its length and three stretches of its bytes, since all of a long recording would take a while."""
        size = self.path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with self.path.open("rb") as file:
            for start in (0, size // 2, max(0, size - SAMPLED_BYTES)):
                file.seek(start)
                digest.update(file.read(SAMPLED_BYTES))
        return digest.hexdigest()[:16]

    def frames(self, after: Position, wanted: Callable[[int], bool]) -> Generator[Frame, None, None]:
        import av

        (number, seconds, stamp), turn = after, None
        try:
            # A playlist could otherwise make the decoder fetch addresses.
            options = {"protocol_whitelist": "file"}
            with av.open(f"file:{self.path}", container_options=options) as container:
                if (stream := container.streams.best("video")) is None:
                    raise UsageError(f"{self.path} has no video stream.")
                video: Any = stream
                video.codec_context.thread_type = "AUTO"
                step, tick = 1 / float(self.fps or video.guessed_rate or 25), float(video.time_base)
                for frame in _decoded_after(container, video, after):
                    # A recorder's clock may be missing, or jump back.
                    timed = not self.fps and None not in (stamp, frame.pts) and frame.pts > stamp
                    seconds = 0.0 if seconds is None else seconds + ((frame.pts - stamp) * tick if timed else step)
                    number, stamp = number + 1, frame.pts
                    turn = round(frame.rotation / 90) % 4 if turn is None else turn
                    size = (frame.height, frame.width) if turn % 2 else (frame.width, frame.height)
                    yield Frame(Position(number, seconds, stamp), size, partial(self._picture, frame, turn))
        except av.FFmpegError as error:
            advice = " To crop the part before, leave out the later boxes." if number else ""
            raise UsageError(f"Cannot decode frame {number + 1} of {self.path}: {error.strerror}.{advice}") from None

    def _picture(self, frame: Any, turn: int) -> Image.Image:
        if frame.format.name.startswith("gray") and frame.format.components[0].bits > 8:
            values = self.reformatter.reformat(frame, format="gray16le").to_ndarray()
            image = Image.fromarray(stretch(values[..., None])[..., 0])
        else:
            # Four bytes to a pixel is Pillow's own layout, which it uses without a copy.
            plane: Any = self.reformatter.reformat(frame, format="rgb0").planes[0]
            image = Image.frombuffer("RGBX", (frame.width, frame.height), plane, "raw", "RGBX", plane.line_size, 1)
        # Both libraries measure the angle anticlockwise.
        return image.rotate(90 * turn, expand=True) if turn else image


def _decoded_after(container: Any, stream: Any, after: Position) -> Iterator[Any]:
    if after.stamp is not None and INDEXED & set(container.format.name.split(",")):
        container.seek(after.stamp, stream=stream)
        frames = container.decode(stream)
        reached = next((frame.pts for frame in frames if frame.pts is None or frame.pts >= after.stamp), None)
        if reached == after.stamp:
            return frames
        container.seek(0)
    return islice(container.decode(stream), after.number, None)


def _natural(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def _mot_rate(path: Path) -> float | None:
    """A MOT sequence states its rate in a file beside its folder of frames."""
    try:
        (parser := configparser.ConfigParser()).read(path, encoding="utf-8-sig")
        return parser.getfloat("Sequence", "frameRate", fallback=None)
    except (configparser.Error, ValueError) as error:
        raise UsageError(f"Cannot read the frame rate in {path}: {error}. Give it in --fps.") from None
