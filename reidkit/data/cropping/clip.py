"""One recording, from its boxes to its rows in the manifest."""

import logging
import math
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from reidkit.data.cropping.boxes import NO_TRACK, BoxReader
from reidkit.data.cropping.cutting import JOURNAL, Crop, Cutter
from reidkit.data.cropping.frames import FrameFolder, Video
from reidkit.data.cropping.listing import Listing, time_text
from reidkit.data.inputs import named_modality
from reidkit.data.manifest import normal_name
from reidkit.data.records import Modality, digest_of
from reidkit.data.spectrum import MIXED_PALETTES, MODALITY_OF, modality_of
from reidkit.data.times import Time, parse_time
from reidkit.errors import UsageError
from reidkit.utils.files import held, read_json, remove_partial, write_json
from reidkit.utils.formats import CLIP

logger = logging.getLogger(__name__)

Place = str | os.PathLike[str]
RECORD = "clip.json"
DOUBTFUL_SHARE = 0.1
"""Up to this share of a clip's frames, or one, may be of unclear modality, as when a camera switches."""


@dataclass(frozen=True)
class Summary:
    manifest: Path
    folder: Path
    added: dict[str, int]
    """The new rows, by modality. It is empty if the manifest already had this clip."""
    dropped: dict[str, int]
    """The boxes that gave no row, by reason."""


def crop(
    source: Place,
    boxes: Place,
    *,
    camera: str,
    output: Place,
    modality: str = "auto",
    start: str | None = None,
    fps: float | None = None,
    interval: float = 0.5,
    min_size: tuple[int, int] = (32, 12),
    first_frame: int = 1,
    category: int | None = None,
) -> Summary:
    """Cut the boxes out of a video or a folder of frames, and add the crops to the manifest in `output`.

    A track gives at most one crop in each `interval` seconds, and none while its picture stays the same. An interval
    of 0 keeps all. `min_size` is a height and a width, and `start` is the time of the first frame. The same call
    continues a run that was stopped, and does nothing after one that finished.
    """
    path, root, named = Path(source), Path(output), named_modality(modality)
    if not 0 <= interval < math.inf or not (fps is None or 0 < fps < math.inf):
        raise UsageError("--interval must be 0 or more seconds, and --fps above 0.")
    if not (camera.isprintable() and re.match(r"\w", camera) and (view := normal_name(camera, "The camera"))):
        raise UsageError(f"{camera!r} cannot name a camera. Begin with a letter or a digit, as in gate or 2.")
    begins = None if start is None else parse_time(str(start), "--start")
    frames = FrameFolder(path, fps) if path.is_dir() else Video(path, fps)
    timed = frames.names is None or frames.fps
    if begins and not timed:
        raise UsageError(f"The frames in {path} have no times for --start to set. Give their rate in --fps.")
    found = BoxReader(path, frames.names, first_frame, category).read(Path(boxes))
    # By content, since recorders reuse names and people rename files.
    key, parent = digest_of([view, frames.digest()])[:10], root / _plain(view)
    folder = next(parent.glob(f"*-{key}"), parent / f"{_plain(path.absolute().stem)}-{key}")
    cut = {"boxes": found.digest(), "fps": frames.fps, "interval": interval, "min_size": list(min_size)}
    settings = cut | {"modality": named, "start": begins and time_text(begins)}
    folder.mkdir(parents=True, exist_ok=True)
    with held(folder, f"Another process is cropping {path} into {root}."):
        listing, before = Listing(root), read_json(folder / RECORD, CLIP) if (folder / RECORD).exists() else {}
        if key in listing.clips:
            if changed := [name for name, value in settings.items() if before.get(name) != value]:
                raise UsageError(
                    f"{listing.path} already has this clip, with other settings: {', '.join(changed)}. To cut it "
                    f"again, first delete the rows whose paths are in {folder}."
                )
            (folder / JOURNAL).unlink(missing_ok=True)
            return Summary(listing.path, folder, {}, {})
        if timed:
            listing.start(begins)
        if any(before.get(name) != value for name, value in cut.items()):
            for stale in (folder / JOURNAL, *folder.glob("[0-9]" * 7 + "*_*.jpg")):
                stale.unlink(missing_ok=True)
        remove_partial(folder)
        write_json(folder / RECORD, {"source": path.name, **settings}, CLIP)
        cutter = Cutter(folder, found, interval, min_size)
        cutter.run(frames)
        dropped = found.dropped + cutter.dropped
        crops = [each for each in cutter.crops if (folder / each.name).exists()]
        if not crops:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
            raise UsageError(f"No box of {boxes} gave a crop: {reasons}. See --min-size, and the frame's size.")
        modalities = _modalities(crops, named, path)
        for each in set(crops) - modalities.keys():
            (folder / each.name).unlink()
            dropped["of unclear modality"] += 1
        _add_rows(root, folder, camera, modalities, begins)
        (folder / JOURNAL).unlink()
    return Summary(listing.path, folder, dict(Counter(modalities.values())), dict(dropped))


def _modalities(crops: list[Crop], named: Modality | None, source: Path) -> dict[Crop, Modality]:
    if named:
        if sum(each.look == "false colour" for each in crops) > DOUBTFUL_SHARE * len(crops):
            logger.warning("%s looks like false-colour thermal, and is listed as %s. %s", source, named, MIXED_PALETTES)
        return dict.fromkeys(crops, named)
    frames = {each.frame: each.look for each in crops}
    doubts = Counter(look for look in frames.values() if look not in MODALITY_OF)
    if doubts.total() > (max(1, DOUBTFUL_SHARE * len(frames)) if len(frames) > 2 else 0):
        modality_of(doubts.most_common(1)[0][0], f"--modality is auto, and {source}")
    return {each: MODALITY_OF[each.look] for each in crops if each.look in MODALITY_OF}


def _add_rows(root: Path, folder: Path, camera: str, crops: dict[Crop, Modality], begins: Time | None) -> None:
    # Other clips are cut at the same time, and the owner may have edited the file meanwhile.
    with FileLock(root / ".manifest.lock"):
        listing, times = Listing(root), {}
        if timed := {each: each.seconds for each in crops if each.seconds is not None}:
            start = listing.start(begins)
            for modality in set(crops.values()):
                own = [start.seconds + seconds for each, seconds in timed.items() if crops[each] == modality]
                listing.refuse_overlap(normal_name(camera, "The camera"), modality, min(own), max(own))
            times = {each: time_text(Time(start.seconds + seconds, start.clock)) for each, seconds in timed.items()}
        place = folder.relative_to(root).as_posix()
        rows = [
            {
                "path": f"{place}/{each.name}",
                "modality": modality,
                "camera": camera,
                # A tracker counts from 1 again in each video.
                "track": "" if each.track == NO_TRACK else f"{folder.name}-{each.track}",
                "time": times.get(each, ""),
            }
            for each, modality in crops.items()
        ]
        remove_partial(root, listing.path.name)
        listing.add(rows)


def _plain(name: str) -> str:
    """A part of a path that is safe on any system, and that a spreadsheet keeps as text."""
    return re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).strip("_")[:40] or "clip"
