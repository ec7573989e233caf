"""Any supported image as upright 8-bit RGB."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PREFIXES, SAMPLEFORMAT, TiffImageFile

from reidkit.data.contrast import stretch
from reidkit.data.jpeg import bare_jpeg
from reidkit.errors import UsageError

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
"""Pillow knows more, and hands some of those to other programs."""
MAX_PIXELS = 2**26
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation."""
SMALL_FILE = 2**16
"""In bytes. A larger file takes far longer to decode than to open."""
PNG_DEPTH = 24
"""The place of the bit depth in a PNG file."""

Oriented = tuple[Image.Image, int]


def read_image(source: str | os.PathLike[str] | Image.Image) -> Image.Image:
    """The picture in a file or a Pillow image, upright and in 8-bit RGB. Deeper values are stretched to fit."""
    try:
        image, orientation = _from_pillow(source) if isinstance(source, Image.Image) else _from_path(source)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(stretch(np.atleast_3d(np.asarray(image)))[..., 0])
        if image.has_transparency_data:
            # Black, as padding is. Dropping the alpha would show whatever lies under it.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
        if image.mode != "RGB" or image is source or isinstance(image, ImageFile.ImageFile):
            image = image.convert("RGB")  # Always a copy, which belongs to neither the caller nor a file.
        image.info = {}  # Or it would be turned again if it were passed back in.
        return image.transpose(TURNS[orientation]) if orientation in TURNS else image
    except MemoryError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything in the decoders.
        raise UsageError(f"Cannot read the image {source}: {error}") from None


def _from_path(source: str | os.PathLike[str]) -> Oriented:
    path = source if isinstance(source, Path) else Path(source)
    if not path.is_file():
        raise ValueError("no such file")
    # Unbuffered, since at each system call the threads that decode wait for each other.
    with path.open("rb", buffering=0) as file:
        if len(data := file.read(SMALL_FILE)) < SMALL_FILE and (image := bare_jpeg(data, MAX_PIXELS)):
            return image, 1
        file.seek(0)
        return _from_file(io.BufferedReader(file))


def _from_file(file: IO[bytes], page: int = 0) -> Oriented:
    try:
        image = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        if not _bytes(file, 4).startswith(tuple(PREFIXES)):
            raise ValueError(f"cannot identify it as any of {', '.join(FORMATS)}") from None
        return _deep_tiff(file, page)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    image.seek(page)
    if not _is_deep(image, file):
        return _loaded(image)
    if image.format == "TIFF":
        return _deep_tiff(file, page)
    if image.format == "PPM" or page:
        raise ValueError("16-bit colour is read only from a TIFF, or the first frame of a PNG")
    from reidkit.data.deep import read_png

    orientation = _loaded(image)[1]
    return read_png(_bytes(file)), orientation


def _from_pillow(image: Image.Image) -> Oriented:
    """An image that is still as Pillow opened it is read from its file, if that holds more than Pillow takes."""
    if not (image.width and image.height):
        raise ValueError("it has no pixels")
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF", "PPM"):
        return _loaded(image)
    if image.tile and image.fp:
        return _from_file(io.BytesIO(_bytes(image.fp)), image.tell()) if _is_deep(image, image.fp) else _loaded(image)
    if image.filename and (path := Path(os.fsdecode(image.filename))).is_file():
        # The file may since have been replaced by anything.
        with suppress(OSError, EOFError), path.open("rb") as file:
            stored = Image.open(file, formats=FORMATS)
            if _is_deep(stored, file):
                stored.seek(image.tell())
                if stored.tobytes() == image.tobytes():
                    return _from_file(file, image.tell())
    if isinstance(image, TiffImageFile) and _is_deep_tiff(image) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) != 1:
        raise ValueError("Pillow loads a deep TIFF rightly only if it is grey and black is zero. Pass the file's path")
    return _loaded(image)


def _loaded(image: Image.Image) -> Oriented:
    image.load()
    try:
        return image, int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF leaves the pixels sound.
        return image, 1


def _is_deep(image: ImageFile.ImageFile, file: IO[bytes]) -> bool:
    if isinstance(image, TiffImageFile):
        return _is_deep_tiff(image)
    if image.format == "PPM":
        return image.mode == "RGB" and any(isinstance(each.args, tuple) and each.args[-1] > 255 for each in image.tile)
    return image.format == "PNG" and _bytes(file, PNG_DEPTH + 1)[PNG_DEPTH] == 16


def _is_deep_tiff(image: TiffImageFile) -> bool:
    return max(image.tag_v2.get(BITSPERSAMPLE, (1,))) > 8 or max(image.tag_v2.get(SAMPLEFORMAT, (1,))) > 1


def _deep_tiff(file: IO[bytes], page: int) -> Oriented:
    # Imported here and above, so that 8-bit files do not wait for these decoders.
    from reidkit.data.deep import read_tiff

    return read_tiff(_bytes(file), page, MAX_PIXELS)


def _bytes(file: IO[bytes], count: int = -1) -> bytes:
    file.seek(0)
    return file.read(count)
