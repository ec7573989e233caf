"""Any supported image file as upright 8-bit RGB."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from reidkit.errors import UsageError

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
"""Pillow knows more, and hands some of those to other programs."""
MAX_PIXELS = 2**26
OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def read_image(source: Path | Image.Image) -> Image.Image:
    try:
        image = _open(source) if isinstance(source, Path) else ImageOps.exif_transpose(source)
        if image.mode.startswith(("I", "F")):
            image = _stretch(np.asarray(image, dtype=np.float32))
        if image.has_transparency_data:
            # Black, as padding is. Dropping the alpha would show whatever lies under it.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except MemoryError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything in Pillow's parsers.
        raise UsageError(f"Cannot read the image {source}: {error}") from None


def _open(path: Path) -> Image.Image:
    if not path.is_file():
        raise ValueError("no such file")
    with Image.open(path, formats=FORMATS) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} is over the limit of {MAX_PIXELS:,} pixels")
        deep = file.mode.startswith("RGB") and any(";16" in str(tile.args) for tile in file.tile)
        ImageOps.exif_transpose(file, in_place=True)
        if not deep or file.format not in ("PNG", "TIFF"):
            return file
        image = _stretch(256 * np.asarray(file, dtype=np.float32)[..., :3] + _low_bytes(path)[..., :3])
        if file.mode == "RGBA":
            image.putalpha(file.getchannel("A"))
        return image


def _low_bytes(path: Path) -> np.ndarray:
    """Of 16-bit channels Pillow keeps the high bytes alone. Read in the other byte order, it keeps the low ones."""
    with Image.open(path, formats=FORMATS) as file:
        for number, tile in enumerate(file.tile):
            layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            channels, _, order = str(layout).partition(";")
            if channels == "LA":
                raise ValueError("it has 16-bit grey with alpha. Save it without the alpha")
            file.tile[number] = tile._replace(args=(f"{channels};{OTHER_BYTE[order]}", *rest))
        return np.asarray(ImageOps.exif_transpose(file))


def _stretch(values: np.ndarray) -> Image.Image:
    """Thermal frames use a narrow part of 16 bits, which a plain conversion would clip to white or flatten."""
    finite = values[np.isfinite(values)]
    if finite.size == 0:
        raise ValueError("none of its values is finite")
    low, high = np.percentile(finite, [0.5, 99.5])
    if low == high:
        low, high = finite.min(), finite.max()
    scaled = np.nan_to_num((values - low) / (high - low or 1))
    return Image.fromarray((scaled.clip(0, 1) * 255).round().astype(np.uint8))
