"""Wild readings, such as a 0 from a meter at 13,600, which would set a window's scale."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Track

MOST_OUTLIERS, VALUES_PER_OUTLIER = 3, 24  # On each side of a window's other values.
FENCE = 6.0  # In ranges of those other values.


def find_outliers(windows: tl.Array) -> tl.Array:
    """Return which values of (windows, steps) lie far outside the rest of theirs. NaN is none."""
    ordered, counts = np.sort(windows), (~np.isnan(windows)).sum(axis=1, keepdims=True)
    spared = np.minimum(counts // VALUES_PER_OUTLIER, MOST_OUTLIERS)
    low, high = (np.take_along_axis(ordered, at, 1) for at in (spared, counts - 1 - spared))
    reach = np.where(high > low, FENCE * (high - low), np.inf)
    far: tl.Array = (windows < low - reach) | (windows > high + reach)
    return far


def passing(far: tl.Array) -> tl.Array:
    """Return the outliers that an ordinary value follows. Any after that may be a new level."""
    passed: tl.Array = far & ~np.logical_and.accumulate(far[:, ::-1], axis=1)[:, ::-1]
    return passed


def without_outliers(windows: tl.Array) -> tl.Array:
    """Replace each passing outlier with the next ordinary value."""
    if not (wild := passing(find_outliers(windows))).any():
        return windows
    places = np.where(wild, wild.shape[1], np.arange(wild.shape[1]))
    return np.take_along_axis(windows, np.minimum.accumulate(places[:, ::-1], axis=1)[:, ::-1], 1)


def spikes(track: Track, window: int) -> tl.Array:
    """Return which slots are outliers between ordinary values, in windows that overlap by half."""
    window = min(window, len(track))
    starts = np.arange(0, len(track), max(1, window // 2)).clip(max=len(track) - window)
    slots = starts[:, None] + np.arange(window)
    far = find_outliers(track.filled[slots])
    found = np.zeros(len(track), bool)
    found[slots[passing(far) & passing(far[:, ::-1])[:, ::-1]]] = True
    return found


def recur(spiking: tl.Array, season: int) -> bool:
    """Say whether spikes come at even distances, as a weekly job does, and so are no faults."""
    spans = np.diff(np.flatnonzero(np.diff(spiking, prepend=False) & spiking))
    if len(spans) < 2:
        return bool(len(spans) and season > 1 and (spans[0] + 1) % season <= 2 < spans[0])
    return bool((np.abs(spans / np.median(spans) - 1) < 0.1).mean() > 0.6)
