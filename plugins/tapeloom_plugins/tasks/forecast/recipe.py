"""What is learned from the training rows before any model: the window, season and categories."""

import collections
import math
import zlib
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.clock import DAY, Clock
from tapeloom_plugins.tasks.forecast.outliers import recur, spikes
from tapeloom_plugins.tasks.forecast.settings import Settings

_WINDOW = 168  # A week of hours, half a year of days, or fourteen years of months.
_SEASONS = 14  # Two weeks of hours, so that each hour of the week is there twice.
_VOTING_SERIES = 100
_UNIT_SLOTS = 24
# A year of days, or two weeks of hours. The ridge has a weight for each lag and step ahead, so a
# window that kept growing with the horizon would cost the horizon's square.
_LONGEST = 384
_CATEGORIES = 24
UNKNOWN_TEXT = -1
_OUTLIER = 6.0  # Standard deviations. Further out, a covariate would swamp the other inputs.


@attrs.frozen(eq=False)
class Recipe(Picklable):
    """What training learned about the data, with which tracks are encoded.

    Attributes:
        clock: The time from one step to the next.
        window: How many steps a forecast looks back.
        season: The steps in a cycle, or 1 if there is none.
        cycles: The calendar cycles that are features.
        numbers: The mean and deviation of each numeric covariate.
        categories: The commonest texts of each other covariate, with their shares.
        latest: Where each series ended, as `disguised` gives it, or in an older model the time and
            the value. No forecast is computed from it: it tells which rows training saw.
        zoned: Whether the series had time zones that training took account of.
        unit: For a single long series, the spread of its first values, or else 0. It lets the
            model learn effects of a fixed size, which a window's own scale hides.
        unit_slots: How many values that took. No pair starts among them: it would see its future.
        drops_outliers: Whether wild readings are left out, as they are unless spikes recur.
        cautious: Whether the ridge and the quantiles allow for few rows. A run that began without
            that carries on as it would have.
    """

    clock: Clock
    window: int
    season: int
    cycles: list[str]
    numbers: dict[str, list[float]]
    categories: dict[str, dict[str, float]]
    latest: dict[str, list[float]] = attrs.Factory(dict)
    zoned: bool = False
    unit: float = 0.0
    unit_slots: int = 0
    drops_outliers: bool = False
    cautious: bool = False

    @classmethod
    def learn(
        cls, tracks: Sequence[Track], clock: Clock, settings: Settings, begun: Self | None = None
    ) -> "Recipe":
        """Return the recipe for these tracks, learned only from the slots before their splits.

        A resumed run keeps to the rules of its recipe, `begun`.
        """
        if not any(track.end() for track in tracks):
            raise tl.UsageError("There is nothing to train on: the fullest series has 0 values.")
        parts = [(track, track.split(settings)) for track in tracks]
        season = settings.season or clock.season() or _commonest_season(parts)
        window = settings.window or _choose_window(parts, settings.horizon, season)
        if unknown := [name for name in settings.future if name not in tracks[0].covariates]:
            raise tl.UsageError(
                f"future names {unknown}, but the covariates are {list(tracks[0].covariates)}. "
                "Give them as Series(values, covariates={name: column})."
            )
        numbers, categories = {}, {}
        for name in tracks[0].covariates:
            column = np.concatenate([_covariate(track, name)[:end] for track, end in parts])
            if column.dtype.kind == "O":
                counts = collections.Counter(t for t in column if isinstance(t, str) and t)
                common = counts.most_common(_CATEGORIES)
                categories[name] = {text: count / counts.total() for text, count in common}
            else:
                numbers[name] = scaler(column)
        cycles = clock.cycles(max(end for _, end in parts))
        zoned = any(track.zone for track in tracks)
        drops, cautious = (begun.drops_outliers, begun.cautious) if begun else (True, True)
        drops = drops and not any(recur(spikes(track, window), season) for track in tracks)
        recipe = cls(clock, window, season, cycles, numbers, categories, zoned=zoned)
        recipe = attrs.evolve(recipe, drops_outliers=drops, cautious=cautious)
        first = tracks[0].observed[: max(window, _UNIT_SLOTS)]
        if drops:
            first = np.where(spikes(tracks[0], window)[: len(first)], np.nan, first)
        if len(tracks) == 1 and 2 * len(first) <= parts[0][1] and not np.isnan(first).all():
            unit = float(np.nanmean(np.abs(first - np.nanmean(first))))
            recipe = attrs.evolve(recipe, unit=unit, unit_slots=len(first))
        return recipe.extended(tracks)

    def extended(self, tracks: Sequence[Track]) -> Self:
        """Return a recipe that has also seen these tracks."""
        latest = dict(self.latest)
        for track in tracks:
            if (last := track.end() - 1) >= 0:
                latest[track.name] = disguised(track.moments[last], track.observed[last])
        return attrs.evolve(self, latest=latest)

    def has_seen(self, track: Track) -> tl.Array:
        """Return which of a track's slots were trained or validated on."""
        end = self.latest.get(track.name, [-np.inf, np.nan])
        moments, moment = track.moments, end[0]
        # Row numbers start again in every file, so there the value must agree too.
        same = self.clock.unit != "row" or any(
            end in ([moment, value], disguised(moment, value))
            for value in track.observed[moments == moment]
        )
        seen: tl.Array = (moments <= moment) & same
        return seen

    @property
    def realigns(self) -> bool:
        """Whether a window that holds a change of the clocks is lined up by local time."""
        return self.clock.local_pattern and max(self.window, self.season) * self.clock.size >= DAY

    @property
    def reach(self) -> int:
        """How many slots a forecast looks back: a window or season, and a change of the clocks."""
        return max(self.window, self.season) + self.realigns * int(2 * 3600 / self.clock.size)

    def columns(self, track: Track) -> tl.Array:
        """Return the numbers and then the texts, (slots, covariates), with NaN for no value.

        A text is its place among the categories, or `UNKNOWN_TEXT`.
        """
        columns = np.empty((len(track), len(self.numbers) + len(self.categories)))
        for place, name in enumerate([*self.numbers, *self.categories]):
            is_text = (column := _covariate(track, name)).dtype.kind == "O"
            if name in self.numbers and is_text:
                raise tl.UsageError(f"Covariate {name!r} had numbers in training, but has text.")
            if name in self.categories and not is_text and not np.isnan(column).all():
                raise tl.UsageError(f"Covariate {name!r} had text in training, but has numbers.")
            codes = self.codes(name) if is_text else None
            columns[:, place] = [codes.get(t, UNKNOWN_TEXT) for t in column] if codes else column
        return columns

    def codes(self, name: str) -> dict[str, float]:
        """Return each category's place. The empty text is no value."""
        return {text: float(at) for at, text in enumerate(self.categories[name])} | {"": np.nan}

    def encode(self, columns: tl.Array) -> tl.Array:
        """Return `columns` as features, with 0 for the mean and for unknown texts. It is traced."""
        means, deviations = np.reshape(list(self.numbers.values()), (-1, 2)).T
        scaled = np.nan_to_num((columns[:, : len(means)] - means) / deviations)
        parts = [scaled.clip(-_OUTLIER, _OUTLIER)]
        for place, shares in enumerate(self.categories.values(), len(means)):
            codes = columns[:, place, None]
            matches = np.equal(codes, np.arange(len(shares)))
            parts.append((matches - np.array(list(shares.values()))) * (codes >= 0))
        return np.concatenate(parts, axis=1, dtype="float32")

    def encoded_names(self) -> list[str]:
        """Return the covariate that each feature of `encode` comes from."""
        return [*self.numbers, *(name for name, texts in self.categories.items() for _ in texts)]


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


def _choose_window(parts: Sequence[tuple[Track, int]], horizon: int, season: int) -> int:
    """Return a long window, but one that leaves most rows a whole window before them.

    `parts` has each track with the slot at which its validation starts.
    """
    wanted = max(_WINDOW, 2 * season, min(max(_SEASONS * season, 2 * horizon), _LONGEST))
    lengths = np.array([end for _, end in parts])
    usual = int(np.square(lengths).sum() / max(1, lengths.sum()))  # As seen from a random row.
    window = min(wanted, max(1, usual * 3 // 5))
    return window - window % season if window > season else window


def _commonest_season(parts: Sequence[tuple[Track, int]]) -> int:
    """Return the season that the longest tracks show most often, if a tenth of them do, or 1."""
    longest = sorted(parts, key=lambda part: -part[1])[:_VOTING_SERIES]
    found = [_find_season(track.filled[:end]) for track, end in longest]
    votes = collections.Counter(season for season in found if season > 1).most_common(1)
    return votes[0][0] if votes and votes[0][1] >= len(found) / 10 else 1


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


def disguised(moment: float, value: float) -> list[float]:
    """Return a time as a number, the power of 2 above a value, and a byte's checksum of the value.

    That is enough to recognise the value, and too little to recover it from a shared file.
    """
    size = math.ldexp(1, math.frexp(value)[1])
    return [float(moment), size, float(zlib.crc32(float(value).hex().encode()) % 256)]
