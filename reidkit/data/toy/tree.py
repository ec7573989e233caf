"""Writing the drawn people as a SYSU-MM01 tree."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from filelock import FileLock

from reidkit.data.datasets import sysu
from reidkit.data.records import Dataset
from reidkit.data.toy.cameras import CAMERAS, photograph
from reidkit.data.toy.people import draw_person
from reidkit.errors import UsageError
from reidkit.options import Natural
from reidkit.utils.files import cache_folder, read_text, write_text
from reidkit.utils.progress import progress

Scale = Literal["tiny", "small", "full"]
NOTE = "toy.txt"


class Split(NamedTuple):
    people: int
    visible: int
    infrared: int


SPLITS: dict[Scale, dict[str, Split]] = {
    "tiny": {"train": Split(6, 48, 24), "val": Split(2, 16, 8), "test": Split(4, 16, 8)},
    "small": {"train": Split(48, 768, 576), "val": Split(16, 256, 192), "test": Split(96, 768, 384)},
    "full": {"train": Split(296, 20_284, 9_929), "val": Split(99, 1_974, 1_980), "test": Split(96, 6_775, 3_803)},
}


@dataclass(frozen=True)
class Toy:
    """Drawn pedestrians, generated on first use. `full` has SYSU-MM01's numbers of people and images."""

    root: Path | None = None
    """Where the images are kept. By default, in the cache folder."""
    scale: Scale = "small"
    seed: Natural = 0
    evaluator: ClassVar[str] = "sysu"

    def read(self) -> Dataset:
        root = self.root
        if root is None:
            root = cache_folder() / f"toy-{self.scale}-{self.seed}"
        # Several runs, or the processes of one, may want the same set at once.
        lock = cache_folder() / f"toy-{self.scale}-{self.seed}.lock"
        with nullcontext() if (root / NOTE).is_file() else FileLock(lock):
            write_toy(root, self.scale, self.seed)
        return sysu.read_sysu_layout(root)


def write_toy(folder: Path, scale: Scale = "small", seed: int = 0) -> None:
    """Draw the set into a new or empty folder, unless it already holds this very set."""
    note = f"reidkit toy set: scale={scale} seed={seed}\n"
    if (folder / NOTE).is_file():
        if (found := read_text(folder / NOTE)) != note:
            raise UsageError(f"{folder} holds another {found.strip()}. Set data.scale and data.seed to match it.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    if any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UsageError(f"{folder} is not empty, so the toy set will not be written there.")
    # Drawn aside, so that an interrupted attempt leaves the folder usable.
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        _draw_tree(Path(scratch), SPLITS[scale], seed)
        for path in list(Path(scratch).iterdir()):
            path.rename(folder / path.name)
    write_text(folder / NOTE, note)


def _draw_tree(root: Path, splits: dict[str, Split], seed: int) -> None:
    (root / "exp").mkdir()
    first = 1
    with progress("drawing people", sum(split.people for split in splits.values())) as advance:
        for name, split in splits.items():
            identities = range(first, first + split.people)
            (root / "exp" / f"{name}_id.txt").write_text(",".join(map(str, identities)), encoding="utf-8")
            for position, identity in enumerate(identities):
                rng = random.Random(f"{seed}/{identity}")
                person = draw_person(rng)
                for camera, count in _image_counts(split, position):
                    folder = root / f"cam{camera}" / f"{identity:04d}"
                    folder.mkdir(parents=True)
                    for number in range(1, count + 1):
                        photograph(person, CAMERAS[camera], rng).save(folder / f"{number:04d}.jpg", quality=90)
                advance(1)
            first = identities.stop


def _image_counts(split: Split, position: int) -> Iterator[tuple[int, int]]:
    """One person's images by camera, when the split's totals are dealt out evenly."""
    for cameras, total in ((sysu.CAMERAS["visible"], split.visible), (sysu.CAMERAS["infrared"], split.infrared)):
        each, spare = divmod(total, split.people * len(cameras))
        for offset, camera in enumerate(cameras):
            yield camera, each + (position * len(cameras) + offset < spare)
