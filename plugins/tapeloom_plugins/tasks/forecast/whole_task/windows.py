"""What the network and the ridge read, in the file. There is no axis of origins."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.whole_task import Value, concatenate, stack, where
from tapeloom_plugins.tasks.forecast import outliers, windows
from tapeloom_plugins.tasks.forecast.clock import CYCLES, HARMONICS
from tapeloom_plugins.tasks.forecast.recipe import OUTLIER, Recipe
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.whole_task.cleaning import Slots, slots_before
from tapeloom_plugins.tasks.forecast.windows import FURTHEST


class Window:
    """The last window of a track. Offsets count slots from its origin.

    Attributes:
        history: How many of its slots hold a value.
        level: The mean of its last season.
        spread: Its mean distance from the level.
        seasonal: The forecast that repeats the last season if it has no gap, or the last value.
    """

    def __init__(self, slots: Slots, recipe: Recipe, settings: Settings) -> None:
        self._recipe, self._settings = recipe, settings
        window, season = recipe.window, recipe.season
        self._before, self._ahead = slots_before(recipe), np.arange(settings.horizon)
        values = slots.values[: self._before]
        unbroken = where(values.is_nan(), np.arange(self._before)[::-1], self._before).min()
        self.history = history = unbroken.minimum(window)
        if slots.moves is not None:
            wanted = np.arange(-self._before, settings.horizon)
            first = where(unbroken.constant(wanted < 0, bool), (0 - unbroken).minimum(wanted), 0)
            last = np.where(wanted < 0, -1, settings.horizon - 1)
            aligned = (wanted - slots.moves).clip(first, last) + self._before
            values = slots.values[aligned[: self._before]]
            covariates = {name: column[aligned] for name, column in slots.covariates.items()}
            slots = slots._replace(
                covariates=covariates, times=slots.times and slots.times[aligned]
            )
        self._slots, self._season = slots, where(unbroken >= season, values[-season:], values[-1])
        self.seasonal = self._season[self._ahead % season]

        real = history >= np.arange(window, 0, -1)
        past = values[-window:]
        past = where(real, _without_outliers(past, real) if recipe.drops_outliers else past, 0)
        self.level = level = past[-season:].sum() / history.minimum(season)
        past = where(real, past - level, 0)
        spread = abs(past).sum() / history
        spread = where(spread <= windows.ROUNDING * abs(level), 0, spread)
        self.spread = spread = spread.like(recipe.unit) if window == 1 else spread
        divisor = where(spread > 0, spread, np.inf)
        self._past = (past / divisor).clip(-FURTHEST, FURTHEST)
        self._gain = ((recipe.unit or abs(level) / 4) / divisor).clip(1 / FURTHEST, FURTHEST)

        encoded, names = self._encoded(), recipe.encoded_names()
        self._known = encoded[:, np.flatnonzero(np.isin(names, settings.future))]
        self._known_count = int(np.isin(names, settings.future).sum())
        latest = -1 - np.arange(windows.covariate_rows(len(names)))
        self._present = [
            *(part[0] for part in self._calendar(np.array([-1]))),
            *([self._at(encoded, latest).reshape(-1)] if names else []),
        ]
        self._context = self._find_context()

    def on_real_steps(self, forecast: Value) -> Value:
        """Move a forecast, (horizon,), from even days to those on which the clocks change."""
        if self._slots.moves is None:
            return forecast
        steps, season = self._slots.moves[self._before :] + self._ahead, self._recipe.season
        within = steps.clip(0, len(self._ahead) - 1)
        return forecast[within] + self._season[steps % season] - self._season[within % season]

    def network_inputs(self) -> dict[str, Value]:
        """Return a batch of one."""
        faded = self._past * windows.fading(self._recipe, self._settings)
        inputs = {"window": concatenate([faded, self._context])[None]}
        return inputs | ({"steps": self._steps()[None]} if self._known_count else {})

    def ridge_inputs(self) -> Value:
        """Return a vector."""
        known = []
        if self._known_count:
            stride = windows.ridge_stride(len(self._ahead), self._known_count)
            known.append(self._at(self._known, self._ahead[::stride]).reshape(-1))
        resized = [self._gain * cause for cause in (*known, *self._present)]
        return concatenate([self._past, self._context, *known, *resized, [1]])

    def _encoded(self) -> Value:
        """Return the covariates, (slots, features)."""
        columns = self._slots.covariates
        parts = [self._past.constant(np.empty((self._before + len(self._ahead), 0)))]
        for name, (mean, deviation) in self._recipe.numbers.items():
            scaled = ((columns[name] - mean) / deviation).clip(-OUTLIER, OUTLIER)
            parts.append(where(columns[name].is_nan(), 0, scaled)[:, None])
        for name, shares in self._recipe.categories.items():
            if shares:
                codes = columns[name][:, None]
                matches = codes.equals(np.arange(len(shares))).astype("float64")
                parts.append(where(codes >= 0, matches - list(shares.values()), 0))
        return concatenate(parts[1:] or parts, axis=1)

    def _at(self, array: Value, offsets: tl.Array) -> Value:
        """Return rows of an array of slots. The window's first value stands for earlier ones."""
        return array[(0 - self.history).maximum(offsets) + self._before]

    def _calendar(self, offsets: tl.Array) -> list[Value]:
        """Return sines and cosines, each (offsets, harmonics)."""
        parts = []
        for cycle in self._recipe.cycles:
            assert self._slots.times is not None
            turns = self._slots.times[offsets + self._before] / CYCLES[cycle] % 1
            # ONNX Runtime long had no cosine of float64.
            angles = (2 * np.pi * (turns[:, None] * HARMONICS % 1)).astype("float32")
            parts += [angles.apply(function).astype("float64") for function in ("Sin", "Cos")]
        return parts

    def _find_context(self) -> Value:
        share, size = self.history / self._recipe.window, self.spread + abs(self.level)
        relative = (self.spread / where(size > 0, size, 1) + 1e-3).apply("Log") / 2 + 1
        sizes = [relative, self._gain.apply("Log")] if self._recipe.unit else [relative]
        means = [self._past[-span:].mean() for span in windows.spans(self._recipe.window)]
        fullness = [stack([*means, 1 - share]), share < windows.SHARE_MARKS]
        return concatenate([*fullness, stack(sizes), *self._present])

    def _steps(self) -> Value:
        window, season, steps = self._recipe.window, self._recipe.season, self._ahead
        parts = self._calendar(steps)
        parts += [self._at(self._known, steps - lag) for lag in (0, *windows.known_lags(season))]
        for places in windows.places_alike(window, season, len(steps)):
            alike = self._past[places]
            summaries = [alike[:, 0], alike.mean(1), alike.max(1), alike.min(1)]
            parts += [stack(summaries, axis=1), self._at(self._known, places[:, 0] - window)]
        zero = (0 - self.level) / where(self.spread > 0, self.spread, 1)
        last, recent = self._past[-season:], self._at(self._known, -1 - np.arange(season))
        extremes = stack([last.min(), last.max(), zero.clip(-FURTHEST, FURTHEST) / 4])
        shared = concatenate([recent.mean(), extremes]).apply("Expand", [len(steps), 1])
        return concatenate([*parts, shared, (steps / len(steps))[:, None]], axis=1)


def _without_outliers(past: Value, real: Value) -> Value:
    ordered, count = where(real, past, np.inf).sorted()[0], real.count()
    spared = (count // outliers.VALUES_PER_OUTLIER).minimum(outliers.MOST_OUTLIERS)
    low, high = ordered[spared], ordered[count - 1 - spared]
    reach = where(high > low, outliers.FENCE * (high - low), np.inf)
    ordinary = real & (past >= low - reach) & (past <= high + reach)
    following = concatenate([past[ordinary], [np.nan]])[ordinary.cumsum()[:-1]]
    return where(following.is_nan(), past, following)
