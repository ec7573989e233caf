"""Reading users' text, and writing files that are never seen half-written."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from reidkit.errors import UsageError

FORMAT = 1
"""The format number that every stored file carries."""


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
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder, so that it also holds whatever temporary files the writer makes beside its own.
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        aside.mkdir()
        scratch = aside / path.name
        yield scratch
        if scratch.is_file():
            # Or a power cut could leave the new name on bytes that never reached the disk.
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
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


def check_format(number: object, path: Path | str) -> None:
    if str(number) != str(FORMAT):
        raise UsageError(f"{path} has format {number}, and this reidkit reads format {FORMAT}. Upgrade reidkit.")


def parse_stored(text: str, path: Path) -> dict[str, Any]:
    """A JSON object that reidkit wrote."""
    try:
        stored = json.loads(text)
        number = stored["format"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged, or was not written by reidkit.") from None
    check_format(number, path)
    return stored


def read_json(path: Path) -> dict[str, Any]:
    return parse_stored(read_text(path, limit=2**34), path)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        try:
            safetensors.torch.save_file(packed, scratch, {"reidkit": json.dumps({"format": FORMAT, **description})})
        except safetensors.SafetensorError as error:
            raise UsageError(f"Could not write {path}: {error}. What was stored before is kept.") from None
        # safetensors ignores the umask, which would hide a model from the colleagues who can read its run.
        scratch.chmod(scratch.parent.stat().st_mode & 0o666)


def read_description(path: Path) -> dict[str, Any]:
    """Of any safetensors file. It is empty unless reidkit wrote the file."""
    _require_file(path)
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get("reidkit")
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged or is not a safetensors file: {error}") from None
    return {} if text is None else parse_stored(text, path)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    description = read_description(path)
    return safetensors.torch.load_file(path), description


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"{path}: no such file.")
