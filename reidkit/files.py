"""Reading users' text, and writing files that are never seen half-written."""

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
from torch import Tensor

from reidkit.errors import UsageError

FORMAT = 1
"""The format number that every stored file carries."""


def cache_folder() -> Path:
    return Path(os.environ.get("REIDKIT_CACHE") or "~/.cache/reidkit").expanduser()


def read_text(path: Path, *, limit: int = 2**30) -> str:
    if not path.is_file():
        raise UsageError(f"{path}: no such file.")
    if path.stat().st_size > limit:
        raise UsageError(f"{path} is larger than the limit of {limit:,} bytes.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def file_digest(path: Path) -> str:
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
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def check_format(number: object, path: Path | str) -> None:
    if str(number) != str(FORMAT):
        raise UsageError(f"{path} has format {number}, and this reidkit reads format {FORMAT}. Upgrade reidkit.")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        try:
            safetensors.torch.save_file(packed, scratch, {"reidkit": json.dumps({"format": FORMAT, **description})})
        except safetensors.SafetensorError as error:
            raise UsageError(f"Could not write {path}: {error}") from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of any safetensors file, and its description, which is empty unless reidkit wrote it."""
    if not path.is_file():
        raise UsageError(f"{path}: no such file.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            description = json.loads((file.metadata() or {}).get("reidkit", "{}"))
        tensors = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged or is not a safetensors file: {error}") from None
    if description:
        check_format(description["format"], path)
    return tensors, description
