"""Adding a clip's rows to a manifest that its owner may have edited."""

import csv
import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from reidkit.data.csv_files import find_header, read_rows
from reidkit.data.folder import MANIFEST, manifests_in
from reidkit.data.layout import clean_path
from reidkit.data.manifest import NOT_KNOWN, normal_name
from reidkit.data.records import MODALITY_WORDS
from reidkit.data.times import CLOCKS, Clock, Time, parse_time
from reidkit.errors import UsageError
from reidkit.utils.files import write_text

REQUIRED = ("path", "modality")
COLUMNS = (*REQUIRED, "camera", "track", "time")
CLIP_KEY = re.compile(r"-([0-9a-f]{10})$")
"""The end of the name of a clip's folder."""
HOUR = 3600


class Listing:
    """What a folder's manifest says now of its clips and their times."""

    def __init__(self, root: Path) -> None:
        self.path = next(iter(manifests_in(root)), root / MANIFEST)
        self.clips: set[str] = set()
        self.clock: Clock | None = None
        self.times: dict[tuple[str, str | None, str | None], list[float]] = defaultdict(list)
        """By folder, camera and modality."""
        for where, cells in read_rows(self.path, REQUIRED, COLUMNS[2:], quiet=True) if self.path.exists() else ():
            folder = posixpath.dirname(clean_path(cells["path"]))
            self.clips.update(CLIP_KEY.findall(folder))
            if cells["time"].lower() not in NOT_KNOWN:
                time = parse_time(cells["time"], f"{where}: the time")
                self.clock = self.clock or time.clock
                camera = normal_name(cells["camera"], f"{where}: the camera")
                key = folder, camera, MODALITY_WORDS.get(cells["modality"].lower())
                self.times[key].append(time.on(self.clock, f"{where}: the time"))

    def start(self, given: Time | None) -> Time:
        """Without a given start, a clip begins well after all others, so that it seems simultaneous with none."""
        if given:
            given.on(self.clock, f"The times of {self.path} do not go with --start. It")
            return given
        if self.clock not in (None, "seconds"):
            raise UsageError(f"Each time in {self.path} is {CLOCKS[self.clock]}. Give the first frame's in --start.")
        return Time((max(map(max, self.times.values())) // HOUR + 2) * HOUR if self.times else 0, "seconds")

    def refuse_overlap(self, camera: str | None, modality: str, first: float, last: float) -> None:
        for (folder, *view), times in self.times.items():
            if view == [camera, modality] and CLIP_KEY.search(folder) and first <= max(times) and min(times) <= last:
                raise UsageError(
                    f"With this --start, the clip overlaps in time with {folder}, from the same camera. Run the "
                    "command again with the right --start or --camera."
                )

    def add(self, rows: Sequence[Mapping[str, str]]) -> None:
        """The file's text is kept as it is, but for the headings that it lacks, and is replaced in one step."""
        text = self.path.read_bytes().decode() if self.path.exists() else ",".join(COLUMNS) + "\n"
        separator, header, end = find_header(text.removeprefix("\ufeff"), REQUIRED, self.path)
        lines = io.StringIO(text, newline="").readlines()
        heading = lines[end - 1].rstrip("\r\n")
        newline, missing = lines[end - 1][len(heading) :] or "\n", [name for name in COLUMNS if name not in header]
        lines[end - 1] = separator.join([heading, *missing]) + newline
        if not lines[-1].endswith(("\r", "\n")):
            lines.append(newline)
        added = io.StringIO()
        csv.DictWriter(added, [*header, *missing], delimiter=separator, lineterminator=newline).writerows(rows)
        write_text(self.path.resolve(), "".join(lines) + added.getvalue())


def time_text(time: Time) -> str:
    """To the millisecond, as `parse_time` reads it back. A time with a zone is given in UTC."""
    if time.clock == "seconds":
        return f"{time.seconds:.3f}"
    moment = datetime.fromtimestamp(round(time.seconds, 3), UTC)
    return moment.replace(tzinfo=UTC if time.clock == "zoned" else None).isoformat(timespec="milliseconds")
