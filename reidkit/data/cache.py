"""Large sets' decoded pixels on disk. They are pictures of people, so they are private and go with their files.

An entry is KEY.u8, with one row of pixels for each image, and KEY.json, which is written last and says whose they are.
"""

import difflib
import hashlib
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
import pydantic
from filelock import FileLock

from reidkit.errors import UsageError
from reidkit.utils.files import cache_folder, file_digest

if sys.platform != "win32":
    import fcntl

DECODER = 3
"""Raise it when a file comes to decode to other pixels, so that no cache serves the old ones."""
UNUSED_DAYS = 30
OWN_FILE = re.compile(r"\.?[0-9a-f]{32}\.(u8|json|lock|u8\.\w+\.partial)")
"""Of any release. Nothing else in the folder is ever removed."""

Decode = Callable[[Sequence[Path]], Iterable[np.ndarray]]


class Entry(pydantic.BaseModel):
    decoder: int
    size: tuple[int, int]
    interpolation: str
    digests: list[str]
    """Of the files' contents."""
    files: list[tuple[bytes, int, int] | None]
    """Each file's path, size and time of change. They serve only to prune."""
    used: float

    model_config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.digests), *self.size, 3)

    @property
    def recipe(self) -> tuple[int, tuple[int, int], str]:
        return self.decoder, self.size, self.interpolation

    @property
    def path(self) -> Path:
        """Of the pixels."""
        return folder() / f"{hashlib.sha256(repr((self.recipe, self.digests)).encode()).hexdigest()[:32]}.u8"

    @property
    def paths(self) -> list[Path]:
        return [Path(os.fsdecode(file[0])) for file in self.files if file]

    def is_stale(self) -> bool:
        old = self.decoder != DECODER or time.time() - self.used > UNUSED_DAYS * 86_400
        return old or any(not file or _status(file[0]) != file for file in self.files)


def folder() -> Path:
    return cache_folder() / "images"


def cached(paths: Sequence[Path], size: tuple[int, int], interpolation: str, decode: Decode) -> np.ndarray:
    """The images as a read-only memory map. `decode` yields batches of those whose contents are new."""
    entry = Entry(
        decoder=DECODER,
        size=size,
        interpolation=interpolation,
        files=[_status(os.fsencode(path.absolute())) for path in paths],
        digests=[file_digest(path) for path in paths],
        used=time.time(),
    )
    with _locked():
        stored, path = _entries(), entry.path
        if not any(other.path == path for other in stored):
            earlier = _predecessor(entry, stored)
            _keep_only([other for other in stored if other is earlier or not other.is_stale()])
            try:
                _write(entry, earlier, paths, decode)
            except BaseException as error:
                path.unlink(missing_ok=True)
                if isinstance(error, OSError):
                    raise UsageError(f"Could not write {path}: {error}. REIDKIT_CACHE moves the cache.") from None
                raise
        with _private(path.with_suffix(".json")) as file:
            file.write(entry.model_dump_json().encode())
            file.truncate()
        _keep_only([other for other in _entries() if other.path == path or not other.is_stale()])
        with path.open("rb") as file:
            if sys.platform != "win32":
                # The lock lasts as long as the map, and keeps others from changing the rows in place.
                fcntl.flock(file, fcntl.LOCK_SH)
            # A writable map, even a private one, is refused when it is larger than the memory.
            return np.memmap(file, dtype=np.uint8, mode="r", shape=entry.shape)


def prune(*, wait: bool = True) -> list[Entry]:
    """Remove the entries that are long unused, or whose files have gone or changed. Returns the others."""
    if not folder().is_dir():
        return []
    with _locked(wait):
        _keep_only(kept := [entry for entry in _entries() if not entry.is_stale()])
    return kept


def clear() -> int:
    """Remove every entry, and return the number of bytes. A run that is using one keeps it until it ends."""
    if not folder().is_dir():
        return 0
    with _locked():
        size = sum(path.stat().st_size for path in _own_files())
        _keep_only([])
        if left := _own_files():
            raise UsageError(f"Could not remove {left[0]}. A run may be using it.")
    return size


@contextmanager
def _locked(wait: bool = True) -> Iterator[None]:
    for each in (cache_folder(), folder()):
        each.mkdir(0o700, parents=True, exist_ok=True)
    folder().chmod(0o700)
    with FileLock(folder() / ".lock", mode=0o600, blocking=wait):
        yield


def _entries() -> list[Entry]:
    """Those that are whole."""
    found = []
    for path in _own_files():
        with suppress(OSError, ValueError):
            if path.suffix == ".json":
                entry = Entry.model_validate_json(path.read_bytes())
                found += [entry] if entry.path.stat().st_size == math.prod(entry.shape) else []
    return found


def _own_files() -> list[Path]:
    return sorted(path for path in folder().iterdir() if OWN_FILE.fullmatch(path.name))


def _keep_only(entries: Sequence[Entry]) -> None:
    kept = {entry.path.stem for entry in entries}
    for path in _own_files():
        # Windows cannot remove a file that is in use. A later call will.
        with suppress(PermissionError):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.stem not in kept:
                path.unlink()


def _predecessor(entry: Entry, stored: Sequence[Entry]) -> Entry | None:
    """The largest entry of which most images are still wanted."""
    wanted = set(entry.digests)
    alike = [other for other in stored if other.recipe == entry.recipe]
    alike = [other for other in alike if 2 * sum(map(wanted.__contains__, other.digests)) >= len(other.digests)]
    return max(alike, key=lambda other: len(other.digests), default=None)


def _write(entry: Entry, earlier: Entry | None, paths: Sequence[Path], decode: Decode) -> None:
    """Take over the earlier entry's file, move its rows to their new places, and decode the rest."""
    sources: dict[int, int] = {}
    if earlier:
        earlier.path.with_suffix(".json").unlink()
        if _is_mapped(earlier.path):
            entry.path.touch(0o600)
            shutil.copyfile(earlier.path, entry.path)
        else:
            earlier.path.replace(entry.path)
        blocks = difflib.SequenceMatcher(None, earlier.digests, entry.digests).get_matching_blocks()
        sources = {new + step: old + step for old, new, count in blocks for step in range(count)}
    width = math.prod(entry.shape[1:])
    # The rows keep their order, so in this sequence none is overwritten before it has moved.
    moves = [row for row in sources if row < sources[row]] + [row for row in reversed(sources) if row > sources[row]]
    missing = [row for row in range(len(paths)) if row not in sources]
    with _private(entry.path) as file:
        for row in moves:
            file.seek(sources[row] * width)
            pixels = file.read(width)
            file.seek(row * width)
            file.write(pixels)
        decoded = (image for batch in decode([paths[row] for row in missing]) for image in batch)
        for row, image in zip(missing, decoded, strict=True):
            file.seek(row * width)
            file.write(image.tobytes())
        file.truncate(len(paths) * width)
        os.fsync(file.fileno())


def _is_mapped(path: Path) -> bool:
    """Whether any run may be reading the file."""
    if sys.platform == "win32":
        return True
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _private(path: Path) -> IO[bytes]:
    path.touch(0o600)
    return path.open("r+b")


def _status(path: bytes) -> tuple[bytes, int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return path, status.st_size, status.st_mtime_ns
