"""A search's answers as pictures."""

import logging
from collections.abc import Sequence
from pathlib import Path

from reidkit.reports.rendering import write_page
from reidkit.search import Answer
from reidkit.utils.files import require_suffix

logger = logging.getLogger(__name__)

MOST_PICTURES = 10_000
"""About 25 MB, beyond which a browser labours."""


def write_search_page(path: Path, answers: Sequence[Answer]) -> None:
    require_suffix(path, ".html")
    shown = answers[: max(1, MOST_PICTURES // max((1 + len(answer["matches"]) for answer in answers), default=1))]
    title = f"Search: {len(answers)} {'query' if len(answers) == 1 else 'queries'}"
    if len(shown) < len(answers):
        title += f", of which these are the first {len(shown)}"
        logger.warning("%s shows only the first %d of the %d queries.", path, len(shown), len(answers))
    write_page(path, "search.html", title=title, answers=shown, name=lambda file: Path(file).name)
