"""Deep pixel values to 8 bits. A thermal frame uses a narrow part of its range, and not all of it is the scene."""

import numpy as np

CLIPPED = 0.5
"""The percentage of the scene that saturates at each end."""
BORDER = 4
"""The most lines that a camera's telemetry takes."""
NO_DATA = (0, -9999, -(2**15), 2**14 - 1, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
FENCES = ((3, 2), (1, 2), (10, 12))
"""A spot is what lies in this percentage at one end, and beyond this many times the range of the rest."""
SPOT_LEVELS = 48
"""The grey levels that a spot shares. It may be a distant person, so it is not clipped."""


def stretch(values: np.ndarray) -> np.ndarray:
    """(height, width, channels) numbers as bytes, by a rising curve that is linear over the scene. NaN is black."""
    values = values.astype(np.float64)
    if not np.isfinite(values).any():
        raise ValueError("none of its values is finite")
    for step in (257, 1 / 255):  # An 8-bit picture that was only widened, to 16 bits or to the unit range.
        if values.min() >= 0 and values.max() < 255.001 * step:
            levels = values / step
            if np.abs(levels - levels.round()).max() < 1e-4:
                return levels.round().astype(np.uint8)
    scene = _scene(values)
    return np.nan_to_num(np.interp(values, *_curve(scene[np.isfinite(scene)], _noise(scene)))).round().astype(np.uint8)


def _scene(values: np.ndarray) -> np.ndarray:
    """The values, with NaN for padding, no-data values, and whatever the border holds that is unlike the inside."""
    values = np.where(np.abs(values) < 1e30, values, np.nan)
    rows, columns = (min(BORDER, side // 8) for side in values.shape[:2])
    inside = values[rows : values.shape[0] - rows, columns : values.shape[1] - columns]
    measured = inside[np.isfinite(inside) & ~np.isin(inside, NO_DATA)]
    if not _varies(measured):
        return values
    # Any other fill is one value, far below all the rest.
    if _varies(rest := measured[measured > measured.min()]) and rest.min() - measured.min() > 3 * np.ptp(rest):
        measured = rest
    low, high = _range(measured, 3)
    reach = (high - low) / 2
    return np.where((values >= measured.min() - reach) & (values <= measured.max() + reach), values, np.nan)


def _curve(scene: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the curve, as values and their grey levels."""
    low, high = _range(scene, CLIPPED)
    if low == high:
        return np.array([scene.min(), scene.max()]), np.array([0, 255 * _varies(scene)])
    cold = hot = np.empty(0)
    for percent, times in FENCES:
        bottom, top = _range(scene, percent)
        span = top - bottom
        floor, ceiling = bottom - times * span, top + times * span
        # If the rest is only noise, what stands out from it is the person.
        if span > 8 * noise and (low < floor or high > ceiling):
            least, most = _range(scene[(scene >= floor) & (scene <= ceiling)], CLIPPED)
            least, most = max(least, bottom - span / 2), min(most, top + span / 2)
            cold = _corners(scene[scene < least]) if low < floor else cold
            hot = _corners(scene[scene > most]) if high > ceiling else hot
            low, high = least, most
            break
    darker = np.linspace(0, SPOT_LEVELS * bool(cold.size), cold.size + 1)
    brighter = np.linspace(255 - SPOT_LEVELS * bool(hot.size), 255, hot.size + 1)
    return np.concatenate([cold, [low, high], hot]), np.concatenate([darker, brighter])


def _corners(spot: np.ndarray) -> np.ndarray:
    """Spaced by rank, so that the gap between the scene and the spot takes few levels."""
    return np.unique(np.percentile(spot, np.linspace(0, 100, 9), method="inverted_cdf"))


def _noise(scene: np.ndarray) -> float:
    """The usual difference between neighbours."""
    steps = np.abs(np.diff(scene, axis=1))
    steps = steps[np.isfinite(steps)]
    return _range(steps, 50)[0] if steps.size else 0.0


def _range(values: np.ndarray, percent: float) -> tuple[float, float]:
    # With no interpolation, three equal channels give what one does.
    low, high = np.percentile(values, [percent, 100 - percent], method="inverted_cdf")
    return float(low), float(high)


def _varies(values: np.ndarray) -> bool:
    return bool(values.size and values.min() < values.max())
