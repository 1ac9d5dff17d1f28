"""What is learned from the training rows before any model: the window, scalers and categories."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Picklable
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.clock import Clock, calendar
from tapeloom_plugins.tasks.forecast.settings import Settings

_WINDOW = 168  # A week of hours, half a year of days, or fourteen years of months.
_SHORT_WINDOW = 16
# A year of days, or two weeks of hours. The ridge has a weight for each lag and step ahead, so a
# window that kept growing with the horizon would cost the horizon's square.
LONGEST_FOR_HORIZON = 384
_CATEGORIES = 24
_OUTLIER = 6.0  # Standard deviations. Further out, a covariate would swamp the other inputs.


@attrs.frozen(eq=False)
class Recipe(Picklable):
    """What training learned about the data, with which tracks are scaled and encoded.

    Attributes:
        clock: The time from one step to the next.
        window: How many steps a forecast looks back.
        season: The steps in a cycle, or 1 if there is none.
        cycles: The calendar cycles that are features.
        scalers: The mean and deviation of each series.
        numbers: The mean and deviation of each numeric covariate.
        categories: The commonest texts of each other covariate, with their shares.
        anchor: How many of the latest values make the level, which a forecast departs from.
        levels: The lowest and highest scaled value.
        latest: The time, as a number, and the value at which each series ended. Nothing is
            computed from it: it tells whether a backtest is on rows that training saw.
        zoned: Whether the series had time zones that training took account of.
    """

    clock: Clock
    window: int
    season: int
    cycles: list[str]
    scalers: dict[str, list[float]]
    numbers: dict[str, list[float]]
    categories: dict[str, dict[str, float]]
    anchor: int = 1
    levels: list[float] = attrs.Factory(lambda: [0.0, 0.0])
    latest: dict[str, list[float]] = attrs.Factory(dict)
    zoned: bool = False

    @classmethod
    def learn(cls, tracks: Sequence[Track], clock: Clock, settings: Settings) -> "Recipe":
        """Return the recipe for these tracks, learned only from the slots before their splits."""
        parts = [(track, track.split(settings)) for track in tracks]
        longest, length = max(parts, key=lambda part: part[1])
        season = settings.season or clock.season() or _find_season(longest.filled[:length])
        window = settings.window or _choose_window(parts, settings.horizon, season)
        numbers, categories = {}, {}
        for name in tracks[0].covariates:
            column = np.concatenate([_covariate(track, name)[:end] for track, end in parts])
            if column.dtype.kind == "O":
                counts = collections.Counter(t for t in column if isinstance(t, str) and t)
                common = counts.most_common(_CATEGORIES)
                categories[name] = {text: count / counts.total() for text, count in common}
            else:
                numbers[name] = scaler(column)
        recipe = cls(clock, window, season, clock.cycles(length), {}, numbers, categories)
        recipe = recipe.extended(tracks, settings)
        anchor = recipe._choose_anchor(parts, settings.horizon)
        return attrs.evolve(recipe, anchor=anchor, zoned=any(track.zone for track in tracks))

    def extended(self, tracks: Sequence[Track], settings: Settings) -> "Recipe":
        """Return a recipe that also covers these tracks, for retraining.

        A known series keeps its scaler, because the trained weights rely on it.
        """
        scalers, levels, latest = dict(self.scalers), list(self.levels), dict(self.latest)
        for track in tracks:
            values = track.observed[: track.split(settings)]
            if (values := values[~np.isnan(values)]).size:
                mean, deviation = scalers.setdefault(track.name, scaler(values))
                levels += [float(end - mean) / deviation for end in (values.min(), values.max())]
                last = track.end() - 1
                latest[track.name] = [track.moments[last].item(), track.observed[last].item()]
        return attrs.evolve(self, scalers=scalers, levels=[min(levels), max(levels)], latest=latest)

    def has_seen(self, track: Track) -> tl.Array:
        """Return which of a track's slots were trained or validated on."""
        moment, value = self.latest.get(track.name, (-np.inf, np.nan))
        moments = track.moments
        # Row numbers start again in every file, so there the value must agree too.
        same = self.clock.unit != "row" or value in track.observed[moments == moment]
        seen: tl.Array = (moments <= moment) & same
        return seen

    def _choose_anchor(self, parts: Sequence[tuple[Track, int]], horizon: int) -> int:
        """Return how many of the latest values to average for the level.

        It is the count whose mean, repeated over the horizon, forecasts best. That is 1 for a
        random walk, and large for noise around a constant.
        """
        spans = sorted({min(span, self.window) for span in (1, 4, 16, 64, self.season)})
        errors = np.zeros(len(spans))
        for track, end in parts:
            origins = track.origins(self.window, horizon)
            if (origins := origins[origins + horizon <= end]).size:
                values = track.filled[:end] / self.scalers[track.name][1]
                sums = np.concatenate([[0], np.nancumsum(values)])
                ahead = values[origins + origins % horizon]
                for place, span in enumerate(spans):
                    level = (sums[origins] - sums[origins - span]) / span
                    errors[place] += np.abs(ahead - level).sum()
        return spans[errors.argmin()]

    def encode(self, track: Track) -> tl.Array:
        """Return the covariates, (slots, features), with 0 for the mean and for unknown texts."""
        columns = []
        for name, (mean, deviation) in self.numbers.items():
            if (column := _covariate(track, name)).dtype.kind == "O":
                raise tl.UsageError(f"Covariate {name!r} had numbers in training, but has text.")
            columns.append(np.nan_to_num((column - mean) / deviation).clip(-_OUTLIER, _OUTLIER))
        for name, shares in self.categories.items():
            column = _covariate(track, name)
            if column.dtype.kind != "O" and not np.isnan(column).all():
                raise tl.UsageError(f"Covariate {name!r} had text in training, but has numbers.")
            matches = {text: column.astype(object) == text for text in shares}
            known = np.any(list(matches.values()), axis=0)
            columns += [(matches[text] - share) * known for text, share in shares.items()]
        return np.array(columns, "float32").reshape(len(columns), len(track)).T

    def calendar(self, track: Track) -> tl.Array:
        """Return the calendar features, (slots, features)."""
        nothing = np.empty((len(track), 0), "float32")
        return np.hstack([nothing, *(calendar(track.times, cycle) for cycle in self.cycles)])

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> "Recipe":
        """Undo `attrs.asdict`."""
        fields: dict[str, Any] = saved | {"clock": Clock(**saved["clock"])}
        return cls(**fields)


def scaler(values: tl.Array) -> list[float]:
    """Return the mean and deviation of the values that are there. A constant gets deviation 1."""
    values = values[~np.isnan(values)]
    if not values.size:
        return [0.0, 1.0]
    return [float(values.mean()), float(values.std()) if np.ptp(values) else 1.0]


def _covariate(track: Track, name: str) -> tl.Array:
    if name not in track.covariates:
        raise tl.UsageError(
            f"The model needs the covariate {name!r}, but the data has {list(track.covariates)}."
        )
    return track.covariates[name]


class _Supply(NamedTuple):
    """How many pairs of a window and its horizon there are, and how many series have any."""

    training: int
    validation: int
    series: int


def _choose_window(parts: Sequence[tuple[Track, int]], horizon: int, season: int) -> int:
    """Return a long window, shortened until two thirds of the possible pairs are left.

    `parts` has each track with the slot at which its validation starts.
    """

    def supply(window: int) -> _Supply:
        ahead = [track.origins(window, horizon) - end for track, end in parts]
        counts = np.array([[(a <= -horizon).sum(), (a >= 0).sum()] for a in ahead])
        training, validation = counts.sum(axis=0)
        return _Supply(training, validation, counts.any(axis=1).sum())

    window, most = max(_WINDOW, 2 * season, min(2 * horizon, LONGEST_FOR_HORIZON)), supply(1)
    if not most.training or not most.validation:
        return 1  # No window will do, and the error should ask for the fewest rows.
    # Nine series in ten should keep a pair too. Those too short for even a short window are not
    # counted, or they would shrink the window of all the others.
    most = most._replace(series=supply(_SHORT_WINDOW).series)
    needed = np.multiply(most, (2 / 3, 2 / 3, 0.9))
    while window > 1 and np.less(supply(window), needed).any():
        window = window * 3 // 4
    return window


def _find_season(values: tl.Array) -> int:
    """Return the lag of the autocorrelation's highest clear peak, or 1."""
    values = values[~np.isnan(values)]
    if len(values) < 12 or not np.ptp(values):
        return 1
    steps = np.arange(len(values))
    values = values - np.polyval(np.polyfit(steps, values, 1), steps)
    power = np.abs(np.fft.rfft(values, 2 * len(values))) ** 2
    products = np.fft.irfft(power)[: min(len(values) // 3, 400)]
    peaks = np.flatnonzero((products[1:-1] > products[:-2]) & (products[1:-1] >= products[2:])) + 1
    rises = products - np.minimum.accumulate(products)
    peaks = peaks[np.minimum(products, rises)[peaks] > 0.3 * products[0]]
    if not peaks.size:
        return 1
    # Multiples of the season peak as high as it does, give or take noise.
    return int(peaks[products[peaks] >= 0.9 * products[peaks].max()][0])
