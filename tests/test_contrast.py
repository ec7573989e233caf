import numpy as np
import pytest
from PIL import Image

from reidkit.data.formats import read_image

Y, X = np.mgrid[:128, :64]
UNITS = {"celsius": lambda c: c.astype(np.float32), "counts": lambda c: ((c + 273.15) * 100).astype(np.uint16)}
SIZES = {"small": (14, 8), "usual": (45, 16), "large": (80, 38)}


def scene(size, sharp):
    """Degrees Celsius, and where the person is."""
    distance = ((Y - 64) / SIZES[size][0]) ** 2 + ((X - 32) / SIZES[size][1]) ** 2
    warmth = (distance < 1) * (12 + 2 * np.sin(Y / 3)) if sharp else 14 * np.exp(-distance)
    return 20 + warmth + np.random.default_rng(0).normal(0, 0.1, Y.shape), distance < 1


def grey(values):
    return np.asarray(read_image(Image.fromarray(values)))[..., 0].astype(float)


def spoil(values, fault, unit):
    values = values.copy()
    if fault == "a padded row":
        values[0] = 0
    elif fault == "letterbox":
        values = np.pad(values, ((0, 0), (0, 128)))
    elif fault == "telemetry":
        values[-2:] = np.random.default_rng(1).integers(65536, size=(2, 64))
    elif fault == "no data":
        values[:20, :30], values[-12:] = (-9999 if unit == "celsius" else 65535), 0
    elif fault == "another fill":
        values[:25] = -999 if unit == "celsius" else 1
    elif fault == "hot spot":
        values[8:18, 8:16] = UNITS[unit](np.random.default_rng(1).normal(300, 9, (10, 8)))
    elif fault == "blurred hot spot":
        glow = 280 * np.exp(-((Y - 14) ** 2 + (X - 14) ** 2) / 8)
        values += (glow * (100 if unit == "counts" else 1)).astype(values.dtype)
    return values


@pytest.mark.parametrize("sharp", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_a_clean_crop_is_stretched_linearly(size, sharp):
    celsius = scene(size, sharp)[0].astype(np.float32)
    low, high = np.percentile(celsius, [0.5, 99.5])
    assert np.abs(grey(celsius) - (255 * (celsius - low) / (high - low)).clip(0, 255)).max() < 4


@pytest.mark.parametrize(
    "fault", ["a padded row", "letterbox", "telemetry", "no data", "another fill", "hot spot", "blurred hot spot"]
)
@pytest.mark.parametrize("sharp", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_the_person_keeps_their_contrast(size, sharp, fault):
    celsius, person = scene(size, sharp)
    person &= (Y > 30) & (Y < 110)
    for unit, convert in UNITS.items():
        clean, spoilt = grey(convert(celsius)), grey(spoil(convert(celsius), fault, unit))[:, :64]
        assert spoilt[person].std() > 0.6 * clean[person].std(), unit
        assert np.corrcoef(spoilt[30:110].ravel(), clean[30:110].ravel())[0, 1] > 0.97, unit


def test_a_distant_person_is_not_clipped_as_a_hot_spot():
    person = ((Y - 64) / 10) ** 2 + ((X - 32) / 5) ** 2 < 1
    pixels = grey((20 + Y / 64 + person * (12 + np.sin(Y))).astype(np.float32))
    assert pixels[person].min() > pixels[~person].max() and np.ptp(pixels[person]) > 32
