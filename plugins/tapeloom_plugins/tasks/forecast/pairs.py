"""Which pairs are trained and validated on, and how they are drawn and weighed."""

import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.joining import Forecasts, Joined
from tapeloom_plugins.tasks.forecast.network import MEMBERS
from tapeloom_plugins.tasks.forecast.results import LABELS, Errors
from tapeloom_plugins.tasks.forecast.windows import Windows

_BATCH_SIZE = 128
_RECENT_HORIZONS, _RECENT_PAIRS = 10, 100_000
_NEWEST_SHARE = 0.25
_MEASURED_PAIRS, _RIDGE_PAIRS = 20_000, 50_000
_HEAVIEST = 50.0
_FURTHEST = 1e6  # In spreads. A wilder target could overflow the network's float32.


@attrs.frozen(eq=False)
class Pairs(tl.Source):
    """Batches of windows and what followed them. Filled values are inputs but never targets.

    Attributes:
        joined: What the origins index.
        origins: Those to draw from.
        stops: Each track's first slot that is no target. A horizon is masked from there on.
        divisors: Each track's divisor in MASE. The loss is weighted so that it is that figure.
        outputs: The network's outputs, which all have the same target.
        chances: The running total of each origin's chance. Without it they are taken in order.
    """

    joined: Joined
    origins: tl.Array
    stops: tl.Array
    divisors: tl.Array
    outputs: Sequence[str]
    chances: tl.Array | None = None

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        size = _BATCH_SIZE
        count = size * math.ceil(len(self.origins) / size)
        order = self.origins if self.chances is None else self._draw(random.random(count))
        for windows in self.joined.windows(order[start * size :], size):
            targets, weights = self._targets(windows)
            targets = np.repeat(targets[:, None].astype("float32"), MEMBERS, axis=1)
            yield tl.Batch(
                windows.network_inputs(),
                dict.fromkeys(self.outputs, np.nan_to_num(targets)),
                weights[:, None].astype("float32") * ~np.isnan(targets),
            )

    def for_ridge(self) -> Iterator[tuple[tl.Array, tl.Array]]:
        """Yield weighted inputs and targets, of complete pairs unless those are rare."""
        joined, origins = self.joined, self.origins
        if len(origins) > _RIDGE_PAIRS:
            origins = self._draw(np.random.default_rng(0).random(_RIDGE_PAIRS))
        complete = origins + joined.horizon <= self.stops[joined.owners(origins)]
        full = complete & (joined.history(origins) == joined.recipe.window)
        chosen = full if full.mean() >= 0.5 else complete if complete.mean() >= 0.1 else slice(None)
        for batch in joined.windows(origins[chosen]):
            targets, weights = self._targets(batch)
            # A missing target is taken to be the one before it, or else the level.
            steps = np.maximum.accumulate(np.arange(joined.horizon) * ~np.isnan(targets), axis=1)
            targets = np.nan_to_num(np.take_along_axis(targets, steps, axis=1))
            yield weights * batch.ridge_inputs(), weights * targets

    def _draw(self, uniform: tl.Array) -> tl.Array:
        assert self.chances is not None
        drawn: tl.Array = self.origins[np.searchsorted(self.chances, uniform * self.chances[-1])]
        return drawn

    def _targets(self, windows: Windows) -> tuple[tl.Array, tl.Array]:
        """Return the windows' scaled targets, with NaN for none, and their weights."""
        targets = windows.departures(self.joined.targets(windows, self.stops))
        divisors, spread = self.divisors[self.joined.owners(windows.origins)], windows.spread
        weights = spread / np.maximum(divisors, spread / _HEAVIEST).clip(1e-300)
        return targets.clip(-_FURTHEST, _FURTHEST), np.where(divisors, weights, spread > 0)

    def identity(self) -> dict[str, object]:
        recipe = self.joined.recipe
        return {
            "contents": self.joined.digest(),
            "pairs": len(self.origins),
            "window": recipe.window,
            "season": recipe.season,
        }


@attrs.frozen(eq=False)
class Holdout:
    """The tracks, each divided at its split. No value is a target on both sides.

    Attributes:
        joined: The tracks.
        cuts: Each track's split, as a joined slot.
        ends: The slot after each track's last value.
        validation: The origins from the split on, with a complete horizon where a track has room.
    """

    joined: Joined
    cuts: tl.Array
    ends: tl.Array
    validation: tl.Array

    @classmethod
    def at(cls, joined: Joined, splits: Sequence[int]) -> "Holdout":
        """Divide each track at one of its own slots."""
        cuts = joined.starts + splits
        ends = joined.starts + [track.end() for track in joined.tracks]
        lasts = np.minimum(np.maximum(cuts, ends - joined.horizon), ends - 1)
        origins = np.concatenate(
            list(map(np.arange, np.maximum(cuts, joined.starts + 1), lasts + 1))
        )
        return cls(joined, cuts, ends, origins[joined.history(origins) > 0])

    @property
    def last_origins(self) -> tl.Array:
        """The origin after the last value of each track that has any."""
        origins: tl.Array = self.ends[self.ends > self.joined.starts]
        return origins

    @property
    def measured(self) -> tl.Array:
        """The validation origins on which errors are reported: a sample, if there are many."""
        return _sample(self.validation, _MEASURED_PAIRS)

    def errors(self, forecast: Callable[[Joined, tl.Array], Forecasts]) -> Errors:
        """Return the errors of an ensemble's `forecast` on the measured origins."""
        if not (origins := self.measured).size:
            unknown = dict.fromkeys(list(LABELS)[:5], np.nan)
            return Errors(unknown, dict(unknown))
        return self.joined.errors(forecast(self.joined, origins), origins, self.cuts)

    def validating(self, outputs: Sequence[str], count: int) -> Pairs:
        """Return at most `count` validation pairs. If there are none, one without a target."""
        origins = _sample(self.validation, count) if self.validation.size else self.last_origins[:1]
        return Pairs(self.joined, origins, self.ends, self.joined.naive_errors(self.cuts), outputs)

    def training(self, outputs: Sequence[str], *, refit: bool = False) -> Pairs:
        """Return the pairs before the splits, or with `refit` those up to the very last value.

        Where there is plenty, only each track's recent origins are used. A long track is drawn
        from no more often than a fairly short one. A refit favours the rows that are new to it.
        """
        joined, stops = self.joined, self.ends if refit else self.cuts
        recent = max(_RECENT_HORIZONS * joined.horizon, _RECENT_PAIRS // len(stops))
        earliest = joined.starts + max(1, joined.recipe.unit_slots)
        firsts = np.maximum(earliest, np.minimum(stops - recent, self.cuts))
        origins = np.concatenate(list(map(np.arange, firsts, stops)))
        history = joined.history(origins)
        origins = origins[history >= max(min(2, joined.recipe.window), history.max(initial=0) // 4)]
        if not origins.size:  # A pair without a target lets a run with nothing to learn be saved.
            origins = self.last_origins[:1]
        owners = joined.owners(origins)
        counts = np.bincount(owners)
        chances = np.minimum(1, counts.max() / 4 / counts[owners])
        if 0 < (share := chances[newest := origins >= self.cuts[owners]].sum() / chances.sum()) < 1:
            chances[newest] *= max(1, _NEWEST_SHARE / (1 - _NEWEST_SHARE) * (1 - share) / share)
        return Pairs(joined, origins, stops, joined.naive_errors(stops), outputs, chances.cumsum())


def _sample(origins: tl.Array, count: int) -> tl.Array:
    """Return a random but repeatable choice of at most `count` origins.

    Evenly spaced ones could all fall on the same hour of the day, and so bias a figure.
    """
    if len(origins) <= count:
        return origins
    return np.sort(np.random.default_rng(0).choice(origins, count, replace=False))
