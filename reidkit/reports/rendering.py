"""Templates to files, with pictures and charts inside."""

import base64
import functools
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from PIL import Image

from reidkit.data.formats import read_image
from reidkit.errors import UsageError
from reidkit.utils import formats
from reidkit.utils.files import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

THUMBNAIL = (48, 96)

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("reidkit.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **context: Any) -> None:
    shared = {"format": formats.PAGE.version, "thumbnail": functools.cache(thumbnail)}
    write_text(path, _TEMPLATES.get_template(template).render(**shared, **context))


def thumbnail(path: Path | str, size: tuple[int, int] = THUMBNAIL) -> str | None:
    """None if the image has gone since it was used."""
    try:
        image = read_image(Path(path)).resize(size, Image.Resampling.BICUBIC)
    except UsageError:
        return None
    # Only the pixels travel: a camera's comments and profiles stay behind.
    image.info, buffer = {}, io.BytesIO()
    image.save(buffer, "JPEG", quality=85, optimize=True)
    return _data_address("image/jpeg", buffer)


def chart(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _data_address("image/svg+xml", buffer)


def _data_address(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
