"""The page on which a person answers pairs of images."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple

from reidkit.data.records import digest_of
from reidkit.reports.rendering import write_page

PICTURE = (128, 256)


class Question(NamedTuple):
    first: str
    second: str
    sample: Literal["random", "chosen"]


def write_review_page(path: Path, title: str, root: Path, questions: Sequence[Question], about: dict[str, str]) -> None:
    """Each item of `about` becomes a further column of the CSV file that the page saves."""
    script = files("reidkit.reports").joinpath("templates/review.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # A browser keeps the answers under this key, so another page never takes them for its own.
    key = digest_of([root, about, *questions])
    context = {"root": root, "questions": questions, "about": about, "key": key, "size": PICTURE}
    write_page(path, "review.html", title=title, script=script, script_hash=script_hash, **context)
