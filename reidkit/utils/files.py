"""Reading users' text, and writing files that are never seen half-written."""

import errno
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.utils.formats import MODEL, Fields, Format, upgraded


def cache_folder() -> Path:
    return Path(os.environ.get("REIDKIT_CACHE") or "~/.cache/reidkit").expanduser()


def read_text(path: Path, *, limit: int = 2**30) -> str:
    _require_file(path)
    if path.stat().st_size > limit:
        raise UsageError(f"{path} is larger than the limit of {limit:,} bytes.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def file_digest(path: Path) -> str:
    _require_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def require_suffix(output: Path, suffix: str) -> None:
    """A slip of the hand could otherwise replace a photograph or a model."""
    if output.suffix.lower() != suffix or output.is_dir():
        raise UsageError(f"The output must be a file whose name ends in {suffix}, not {output}.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds, and keeps its permissions."""
    before = path.stat() if path.exists() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder, so that it also holds whatever temporary files the writer makes beside its own.
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        aside.mkdir(mode=0o700)
        scratch = aside / path.name
        yield scratch
        if scratch.is_file():
            # Or a power cut could leave the new name on bytes that never reached the disk.
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
        if before:
            _copy_permissions(before, scratch)
        scratch.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UsageError(f"Could not write {path}: {error.strerror}. What was stored before is kept.") from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def remove_partial(folder: Path, name: str = "*") -> None:
    """What `replacing` left when a process was killed. The caller holds the lock."""
    for partial in folder.glob(f".{name}.*.partial"):
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def held(folder: Path, refusal: str) -> Iterator[None]:
    """The folder's lock, which a killed process lets go."""
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(refusal) from None
    with lock:
        yield


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, fields: Mapping[str, Any], kind: Format[Fields]) -> None:
    write_text(path, json.dumps(kind.stamp(fields), indent=2) + "\n")


def parse_stored(text: str, path: Path, kind: Format[Fields]) -> Fields:
    """A JSON object that reidkit wrote, in the current format."""
    stored = None
    with suppress(ValueError, RecursionError):
        stored = json.loads(text)
    if not isinstance(stored, dict) or "format" not in stored:
        raise UsageError(f"{path} is damaged, or was not written by reidkit.")
    return upgraded(stored, kind, path)


def read_json(path: Path, kind: Format[Fields]) -> Fields:
    return parse_stored(read_text(path, limit=2**34), path, kind)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any], kind: Format[Fields] = MODEL
) -> None:
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        scratch.touch()
        usual = scratch.stat()
        try:
            safetensors.torch.save_file(packed, scratch, {"reidkit": json.dumps(kind.stamp(description))})
        except safetensors.SafetensorError as error:
            raise UsageError(f"Could not write {path}: {error}. What was stored before is kept.") from None
        # safetensors ignores the umask, which would hide a model from the colleagues who can read its run.
        _copy_permissions(usual, scratch)


def read_description(path: Path, kind: Format[Fields] = MODEL) -> dict[str, Any]:
    """Of any safetensors file. It is empty unless reidkit wrote the file."""
    _require_file(path)
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get("reidkit")
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged or is not a safetensors file: {error}") from None
    return {} if text is None else parse_stored(text, path, kind)


def read_tensors(path: Path, kind: Format[Fields] = MODEL) -> tuple[dict[str, Tensor], dict[str, Any]]:
    description = read_description(path, kind)
    return safetensors.torch.load_file(path), description


def _copy_permissions(source: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(source.st_mode)
    if path.stat().st_gid != source.st_gid:
        try:
            shutil.chown(path, group=source.st_gid)
        except PermissionError:  # Another group must not gain what was granted to that one.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    path.chmod(mode)


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"{path}: no such file.")
