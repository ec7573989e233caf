"""What a search returns."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from reidkit.data import Modality
from reidkit.data.times import Clock
from reidkit.search.store import Entry
from reidkit.utils.files import file_digest


class Match(TypedDict):
    path: str
    score: float
    """The cosine or, after re-ranking, one minus the re-ranked distance."""
    modality: Modality
    cosine: NotRequired[float]
    """Only after re-ranking."""
    camera: NotRequired[str]
    track: NotRequired[str]
    name: NotRequired[str]
    time: NotRequired[float | str]
    """Seconds, or a date in ISO 8601."""
    file: NotRequired[Literal["missing", "changed"]]
    """Only if the file no longer holds the picture that was scored."""


class Answer(TypedDict):
    query: str
    matches: list[Match]
    threshold: NotRequired[float]
    """The cosine that a match had to reach, if there was one."""


def match_of(entry: Entry, cosine: float, clock: Clock | None) -> Match:
    match = Match(path=entry.path, score=cosine, modality=entry.modality)
    for key in ("camera", "track", "name"):
        if (value := getattr(entry, key)) is not None:
            match[key] = value
    if entry.time is not None:
        zone = UTC if clock == "zoned" else None
        match["time"] = (
            entry.time
            if clock == "seconds"
            else datetime.fromtimestamp(entry.time, UTC).replace(tzinfo=zone).isoformat()
        )
    return match


def mark_file(match: Match, entry: Entry) -> Match:
    """Look whether the file is still the one that was embedded."""
    try:
        if entry.digest and not Path(entry.path).is_file():
            match["file"] = "missing"
        elif entry.digest and file_digest(Path(entry.path)) != entry.digest:
            match["file"] = "changed"
    except OSError:  # A reader may be allowed the index, and not the pictures.
        match["file"] = "missing"
    return match


def reranked(query: Tensor, vectors: np.ndarray) -> np.ndarray:
    """One minus each distance. A query is re-ranked alone, so its answer does not depend on what else was asked."""
    from reidkit.evaluation import rerank  # It brings in SciPy, which other searches do not wait for.

    return 1 - rerank(query[None], torch.from_numpy(vectors))[0].numpy()
