"""What the models read. Each window is scaled by itself, so it holds nothing of its own future.

A whole-task file is a trace of this code, so it never branches on a value or picks by a mask.
"""

import functools
from collections.abc import Callable

import attrs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.outliers import without_outliers
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.settings import Settings

_COVARIATE_INPUTS, _COVARIATE_ROWS = 64, 24
_RIDGE_KNOWN_INPUTS = 256
_SHARE_MARKS = np.array([0.25, 0.5, 0.75])
_ROUNDING = 1e-12  # A spread below this share of the level is only the error of taking a mean.
_FURTHEST = 20.0  # In spreads. A lone spike in a flat window would swamp the other inputs.


@attrs.frozen(eq=False)
class Slots:
    """What windows are cut from. Each origin has `recipe.reach` slots before it, and a horizon.

    Attributes:
        filled: The values, (slots,), with NaN in unfilled gaps.
        covariates: Encoded, (slots, features).
        calendar: Sines and cosines of the date, (slots, features).
        shifts: By how many steps the local clocks are ahead, (slots,), if the recipe realigns.
    """

    recipe: Recipe
    settings: Settings
    filled: tl.Array
    covariates: tl.Array
    calendar: tl.Array
    shifts: tl.Array | None

    @functools.cached_property
    def known(self) -> tl.Array:
        """The features of the covariates that are known in advance."""
        return self.covariates[:, np.isin(self.recipe.encoded_names(), self.settings.future)]


class Windows:
    """The windows before some origins, each of which has `unbroken` values in a row before it.

    A window reaches back to its track's start or to an unfilled gap, and is padded beyond that.

    Attributes:
        origins: As a column, (origins, 1), as are `history`, `level` and `spread`.
        history: How many of the window's slots hold a value.
        recorded: Those values, (origins, window), with NaN before them.
        level: The mean of the last season.
        spread: The mean distance from the level. It is 0 for a flat window.
        past: (value - level) / spread, (origins, window), with 0 where there is no value.
    """

    def __init__(
        self,
        slots: Slots,
        origins: tl.Array,
        unbroken: tl.Array,
        repair: Callable[[tl.Array], tl.Array] = without_outliers,
    ) -> None:
        self.slots, self._recipe = slots, slots.recipe
        self.origins, self._unbroken = origins[:, None], unbroken[:, None]
        window, season, horizon = self._recipe.window, self._recipe.season, slots.settings.horizon
        self._steps, self._lags = np.arange(horizon), np.arange(window, 0, -1)
        self.history = np.minimum(self._unbroken, window)
        if slots.shifts is None:  # Whole rows are gathered faster than their elements.
            past = sliding_window_view(slots.filled[:-horizon], window)[origins - window]
        else:
            past = slots.filled[self.behind()]
        real = self._lags <= self.history
        self.recorded = past = np.where(real, past, np.nan)
        past = np.where(real, repair(past) if self._recipe.drops_outliers else past, 0)
        self.level = past[:, -season:].sum(axis=1, keepdims=True) / np.minimum(self.history, season)
        past -= self.level
        past *= real
        spread = np.abs(past).sum(axis=1, keepdims=True) / self.history
        self.spread = np.where(spread <= _ROUNDING * np.abs(self.level), 0, spread)
        if window == 1:  # One value has no spread.
            self.spread[:] = self._recipe.unit
        past /= np.where(self.spread > 0, self.spread, np.inf)
        self.past = past.clip(-_FURTHEST, _FURTHEST).astype("float32")

    def departures(self, values: tl.Array) -> tl.Array:
        """Return values, (origins, steps), in each window's units."""
        departures: tl.Array = (values - self.level) / np.where(self.spread > 0, self.spread, 1)
        return departures

    def behind(self) -> tl.Array:
        """Return the slots that `recorded` comes from."""
        return self._at(-self._lags)

    def ahead(self) -> tl.Array:
        """Return the slots that the models forecast, (origins, horizon)."""
        return self._aligned(self._steps)

    def _at(self, offsets: tl.Array) -> tl.Array:
        """Like `_aligned`, where the window's first value stands for any before it."""
        return self._aligned(np.maximum(offsets, -self.history))

    def _aligned(self, offsets: tl.Array) -> tl.Array:
        """Return the slots this far from each origin if the clocks had never changed.

        The models read and forecast such even days. No slot crosses its origin or a gap.
        """
        if self.slots.shifts is not None:
            moved, last = offsets - self._moves(offsets), len(self._steps) - 1
            offsets = np.where(offsets < 0, moved.clip(-self._unbroken, -1), moved.clip(0, last))
        slots: tl.Array = self.origins + offsets
        return slots

    def _moves(self, offsets: tl.Array) -> tl.Array:
        """Return by how many steps the clocks moved forward from before the origin to there."""
        shifts = self.slots.shifts
        assert shifts is not None
        moves: tl.Array = shifts[self.origins + offsets] - shifts[self.origins - 1]
        return moves

    def on_real_steps(self, forecasts: tl.Array) -> tl.Array:
        """Undo `_aligned` for forecasts, (..., origins, horizon).

        When the clocks go forward, the last steps lie beyond them, and follow the last season.
        """
        if self.slots.shifts is None:
            return forecasts
        steps, season = self._steps + self._moves(self._steps), self._recipe.season
        within = steps.clip(0, len(self._steps) - 1)
        beyond = self._repeated(steps, season) - self._repeated(within, season)
        moved: tl.Array = forecasts[..., np.arange(len(steps))[:, None], within] + beyond
        return moved

    def _repeated(self, steps: tl.Array, season: int) -> tl.Array:
        """Return the last season's values for these steps, or the last value if it has a gap."""
        filled, slots = self.slots.filled, self._aligned(steps % season - season)
        return np.where(self._unbroken >= season, filled[slots], filled[self.origins - 1])

    def baselines(self) -> dict[str, tl.Array]:
        """Return the forecasts that repeat the last value and the last season."""
        seasons = {"last_value": 1, "seasonal": self._recipe.season}
        return {name: self._repeated(self._steps, season) for name, season in seasons.items()}

    def network_inputs(self) -> dict[str, tl.Array]:
        """Return `window`, (origins, features), and `steps` if any column is known in advance."""
        # One series has too few pairs to weigh every old value, so those enter smaller.
        fades = self._recipe.unit and not self.slots.settings.future
        past = self.past * self._lags.astype("float32") ** (-0.5 if fades else 0)
        inputs = {"window": np.hstack([past, self._context()])}
        return inputs | ({"steps": self._each_step()} if self.slots.known.shape[1] else {})

    def ridge_inputs(self) -> tl.Array:
        """Return the window, its context, the values known in advance and a 1, side by side."""
        stride = 1 + len(self._steps) * self.slots.known.shape[1] // _RIDGE_KNOWN_INPUTS
        known = self.slots.known[self.ahead()[:, ::stride]].reshape(len(self.past), -1)
        resized = self._gain() * np.hstack([known, self._present()])
        return np.hstack([self.past, self._context(), known, resized, np.ones_like(self.level)])

    def _gain(self) -> tl.Array:
        """Return a size that does not follow the window's spread, in units of that spread.

        A covariate times this has an effect of a fixed size, or else in proportion to the level.
        """
        size = self._recipe.unit or np.abs(self.level) / 4
        gain: tl.Array = size / np.where(self.spread > 0, self.spread, np.inf)
        return gain.clip(1 / _FURTHEST, _FURTHEST)

    def _present(self) -> tl.Array:
        """Return the date and the last rows of covariates, which are fewer if they are wide."""
        features = max(1, self.slots.covariates.shape[1])
        rows = min(max(_COVARIATE_INPUTS // features, 1), _COVARIATE_ROWS)
        latest = self.slots.covariates[self._at(-1 - np.arange(rows))].reshape(len(self.past), -1)
        return np.hstack([self.slots.calendar[self.origins[:, 0] - 1], latest])

    def _context(self) -> tl.Array:
        """Return the window's means, how full it is, its sizes, the date and the covariates."""
        share = self.history / self._recipe.window
        # This tells a small wobble on a high level from counts near zero, in any unit.
        size = self.spread + np.abs(self.level)
        relative = np.log(self.spread / np.where(size > 0, size, 1) + 1e-3) / 2 + 1
        sizes = [relative, np.log(self._gain())] if self._recipe.unit else [relative]
        spans = [max(1, self._recipe.window // parts) for parts in (1, 2, 4, 8)]
        means = [self.past[:, -span:].mean(axis=1, keepdims=True) for span in spans]
        parts = [*means, 1 - share, share < _SHARE_MARKS, *sizes, self._present()]
        return np.concatenate(parts, axis=1, dtype="float32")

    def _each_step(self) -> tl.Array:
        """Return what bears on each step of the horizon, (origins, horizon, features).

        That is its date and known values, and the steps like it in the window with their known
        values: from these the network can tell how much a holiday or a hot day changes.
        """
        window, season, steps = self._recipe.window, self._recipe.season, self._steps
        known, lags = self.slots.known, sorted({0, 1, 1 + season // 8, 1 + season // 4})
        parts = [self.slots.calendar[self.ahead()], *(known[self._at(steps - lag)] for lag in lags)]
        for cycle in (min(season, window), min(7 * season, window)):
            # The offsets that are whole cycles before each step, (horizon, cycles).
            back = (steps % cycle)[:, None] - cycle * np.arange(1, min(window // cycle, 7) + 1)
            alike = self.past[:, window + back]
            summaries = [alike[..., 0], alike.mean(axis=2), alike.max(axis=2), alike.min(axis=2)]
            parts += [np.stack(summaries, axis=2), known[self._at(back[:, 0])]]
        recent, last = known[self._at(-1 - np.arange(season))], self.past[:, -season:]
        zero = self.departures(np.zeros(1)).clip(-_FURTHEST, _FURTHEST) / 4
        shared = np.column_stack([recent.mean(axis=1), last.min(axis=1), last.max(axis=1), zero])
        parts.append(np.repeat(shared[:, None], len(steps), axis=1))
        parts.append(np.broadcast_to((steps / len(steps))[:, None], (len(last), len(steps), 1)))
        return np.concatenate(parts, axis=2, dtype="float32")
