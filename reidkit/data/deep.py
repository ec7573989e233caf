"""PNG and TIFF files of more than 8 bits, of which Pillow reads only some rightly."""

import io

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from reidkit.data.contrast import stretch

CHANNELS = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.RGB: 3}


def read_png(data: bytes) -> Image.Image:
    values = np.atleast_3d(imagecodecs.png_decode(data))
    if values.shape[2] in (2, 4):
        return _image(values[..., :-1], values[..., -1] / np.iinfo(values.dtype).max)
    return _image(values)


def read_tiff(data: bytes, number: int, max_pixels: int) -> tuple[Image.Image, int]:
    """One page, and its EXIF orientation."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages[number].aspage()
        if not 0 < page.imagewidth * page.imagelength <= max_pixels or page.size > 4 * max_pixels:
            raise ValueError(f"its shape {page.shape} is empty, or over the limit of {max_pixels:,} pixels")
        if page.photometric not in CHANNELS or page.imagedepth > 1 or page.dtype is None or page.dtype.kind == "c":
            raise ValueError("a deep TIFF must be a grey or RGB picture of real numbers")
        # tifffile would fill a missing strip with zeros.
        if len(page.dataoffsets) < np.prod(page.chunked) or not all((*page.dataoffsets, *page.databytecounts)):
            raise ValueError("a part of its pixels is missing")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        orientation = page.tags.valueof("Orientation", 1)
    values, channels = np.concatenate(list(planes), axis=2), CHANNELS[PHOTOMETRIC(page.photometric)]
    white = {"u": 2**page.bitspersample - 1, "i": 2 ** (page.bitspersample - 1) - 1}.get(values.dtype.kind, 1)
    colour, opacity = values[..., :channels], None
    if page.extrasamples and page.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED:
        opacity = (values[..., channels] / white).clip(0, 1)
        if page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:
            colour = colour / np.where(opacity > 0, opacity, 1)[..., None]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colour = white - colour.astype(np.float64)
    return _image(colour / 255 if values.dtype == np.uint8 else colour, opacity), orientation


def _image(colour: np.ndarray, opacity: np.ndarray | None = None) -> Image.Image:
    """On black. What is transparent has no say in the contrast."""
    if opacity is None:
        pixels = stretch(colour)
    else:
        pixels = stretch(np.where(opacity[..., None] > 0, colour, 0))
        pixels = (pixels * opacity[..., None]).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
