"""The usual crop: a small JPEG with no metadata, which Pillow takes longer to open than to decode."""

import struct
from contextlib import suppress

from PIL import Image

START = b"\xff\xd8"
FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
"""Baseline, extended and progressive."""
HARMLESS = (0xFFC4, 0xFFDB, 0xFFDD, 0xFFE0, 0xFFFE)
"""Huffman and quantisation tables, the restart interval, JFIF and comments. None can turn the picture."""
SCAN = 0xFFDA
MODES = {1: "L", 3: "RGB"}


def bare_jpeg(data: bytes, max_pixels: int) -> Image.Image | None:
    """The picture from Pillow's own decoder, or None if the file holds anything more, is damaged or is no JPEG."""
    if not data.startswith(START):
        return None
    place, frames = len(START), []
    with suppress(struct.error, ValueError):
        marker, length = struct.unpack_from(">HH", data, place)
        while length >= 2 and (marker in HARMLESS or marker in FRAMES):
            if marker in FRAMES:
                frames.append(struct.unpack_from(">BHHB", data, place + 4))
            place += 2 + length
            marker, length = struct.unpack_from(">HH", data, place)
        if marker == SCAN and len(frames) == 1:
            bits, height, width, channels = frames[0]
            if bits == 8 and channels in MODES and 0 < width * height <= max_pixels:
                return Image.frombytes(MODES[channels], (width, height), data, "jpeg", MODES[channels], "")
    return None
