"""Telling an image's modality from its colours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from reidkit.data.formats import read_image
from reidkit.data.records import Modality
from reidkit.errors import UsageError

Look = Literal["colour", "monochrome", "false colour", "unclear"]

AUTO = "auto"
MODALITY_OF: dict[Look, Modality] = {"colour": "visible", "monochrome": "infrared"}
DOUBTS = {
    "false colour": "looks like false-colour thermal, which a model cannot match with grey thermal. Record in "
    "white-hot grey if you can. If all your thermal images have this palette, give the modality as infrared",
    "unclear": "is neither clearly in colour nor clearly monochrome. Give its modality as visible or infrared",
}
MIXED_PALETTES = "A model cannot match that with grey thermal or take it for visible light. Keep to one palette."
SAMPLES = 32
"""The pixels that are looked at along each side."""
TO_LUMA_AND_CHROMA = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32).T


def look_of(image: Image.Image) -> Look:
    """Judge an RGB image. One sensor value under any palette or tint gives colours that lie on a curve."""
    pixels = np.asarray(image.resize((SAMPLES, SAMPLES), Image.Resampling.NEAREST).convert("RGB"), np.float32).reshape(
        -1, 3
    )
    # Black and white, as in padding and glare, are the same under every light.
    pixels = pixels[(pixels.max(axis=1) > 8) & (pixels.min(axis=1) < 247)]
    if len(pixels) < SAMPLES:
        return "unclear"
    luma, chroma = np.split(pixels @ TO_LUMA_AND_CHROMA, [1], axis=1)
    strength = np.linalg.norm(chroma, axis=1)
    weak, usual, strong = np.sort(strength)[[len(strength) * percent // 100 for percent in (25, 50, 97)]]
    if strong < 2.5:
        # A monochrome picture has no chroma, but for a constant that a codec's rounding may leave.
        return "monochrome" if chroma.std(axis=0).max() < 0.4 else "unclear"
    if usual < 0.3:  # Grey, with a coloured overlay or hot spots.
        return "unclear"
    scatter = _scatter(luma[:, 0], chroma)
    # A real scene has dull parts, and a palette has none. In a rainbow, several hues share one brightness.
    if weak > 60 or (weak > 10 and usual > 35 and scatter < 0.2 * usual):
        return "false colour"
    # What is left is vivid all over, or has one tint, as a night camera's or a street lamp's picture may.
    return "unclear" if weak > 35 or scatter < 0.6 + 0.08 * usual else "colour"


def looks_of(paths: Sequence[Path]) -> list[Look | None]:
    """Judge image files. One that cannot be read has no look, and is reported where it is used."""

    def judged(path: Path) -> Look | None:
        try:
            return look_of(read_image(path))
        except UsageError:
            return None

    return list(map(judged, paths))


def modality_of(look: Look, what: str) -> Modality:
    """Return the modality of an image that has this look, or ask for it."""
    if look not in MODALITY_OF:
        raise UsageError(f"{what} {DOUBTS[look]}.")
    return MODALITY_OF[look]


def settled(looks: Sequence[Look], share: float) -> list[Look]:
    """The unclear images of a group take the look of the rest, if those agree and make up this share of it."""
    clear = [look for look in looks if look != "unclear"]
    return [clear[0]] * len(looks) if len(set(clear)) == 1 and len(clear) >= share * len(looks) else list(looks)


def _scatter(luma: np.ndarray, chroma: np.ndarray) -> float:
    """How far the chroma usually is from that of other pixels of the same brightness."""
    groups = chroma[luma.argsort()][: len(luma) // 16 * 16].reshape(-1, 16, 2)
    return float(np.linalg.norm(groups - groups.mean(axis=1, keepdims=True), axis=2).mean())
