"""From one value for each cell to the network's inputs, a batch at a time.

Values are float64 of shape (rows, columns): a number, or the index of a category. NaN stands for a
missing number or an unseen category. Inputs are much wider, so they are made in parts.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable

_MOST_DEVIATIONS = 100.0  # Keeps a wild value from overflowing the network.
_ROWS_FOR_EACH_RAMP, _MOST_RAMPS = 12, 512
_RAMP_HEIGHT = 2.0  # A ramp then spreads about as widely as a standardised number.
_CHUNK = 1024


@attrs.frozen(eq=False)
class Features(Picklable):
    """The encoding of a row's values as the network's inputs.

    There are three sorts of input, in this order. Each is centred on its training mean.

    1. Ramps, clip((value - offset) / scale, low, high). A number has one that standardises it,
       and one that rises across each interval between its quantiles (Gorishniy et al., 2022).
       The intervals of all numbers come first.
    2. One input for each category, which is 1 in the rows that have it.
    3. For each column in `gappy`, an input that is 1 where its number is missing.

    A NaN value gives 0, the mean, for all its inputs of the first two sorts.

    Attributes:
        sources: The column of each ramp.
        ramps: Their offsets, scales, lows and highs, of shape (4, ramps).
        categories: How many each column has; 0 for numbers.
    """

    sources: tl.Array
    ramps: tl.Array
    categories: tl.Array
    gappy: tl.Array
    means: tl.Array

    @classmethod
    def fit(cls, values: tl.Array, categories: Sequence[int], bins: int) -> "Features":
        """Return the encoding for these training `values`.

        A number gets up to `bins` ramps, and fewer if there are few rows or many columns.
        """
        numeric = [column for column, count in enumerate(categories) if not count]
        # Few rows cannot support many ramps, and with many rows each ramp costs more time.
        budget = min(len(values) // _ROWS_FOR_EACH_RAMP, 2 * math.isqrt(len(values)), _MOST_RAMPS)
        bins = min(bins, budget // max(len(numeric), 1))
        ramps = [(column, *ramp) for column in numeric for ramp in _ramps(values[:, column], bins)]
        ramps.sort(key=lambda ramp: ramp[-1] != _RAMP_HEIGHT)
        table = np.array(ramps, np.float64).reshape(-1, 5).T
        gappy = np.array([at for at in numeric if np.isnan(values[:, at]).any()], np.int64)
        width = len(ramps) + sum(categories) + len(gappy)
        features = cls(
            table[0].astype(np.int64),
            table[1:].copy(),
            np.array(categories, np.int64),
            gappy,
            np.zeros(width),
        )
        sums, counts = np.zeros(width), np.zeros(width)
        for start in range(0, len(values), _CHUNK):
            inputs = features._uncentred(values[start : start + _CHUNK])
            sums += np.nansum(inputs, axis=0, dtype=np.float64)
            counts += (~np.isnan(inputs)).sum(axis=0)
        return attrs.evolve(features, means=(sums / np.maximum(counts, 1)).astype(np.float32))

    @property
    def width(self) -> int:
        """The number of inputs."""
        return len(self.means)

    @property
    def intervals(self) -> int:
        """The number of ramps that rise across an interval."""
        return int((self.ramps[-1] < _MOST_DEVIATIONS).sum())

    def encode(self, values: tl.Array) -> tl.Array:
        """Return float32 inputs of shape (rows, width)."""
        inputs = self._uncentred(values)
        inputs -= self.means
        np.copyto(inputs, 0, where=np.isnan(inputs))
        return inputs

    def chunks(self, values: tl.Array) -> Iterator[tl.Array]:
        """Yield the inputs of any number of rows, a part at a time."""
        return (self.encode(values[at : at + _CHUNK]) for at in range(0, len(values), _CHUNK))

    def predict(self, model: tl.Model, values: tl.Array) -> tl.Array:
        """Return the network's outputs as float64."""
        return np.concatenate([model.predict(chunk) for chunk in self.chunks(values)], dtype="f8")

    def _uncentred(self, values: tl.Array) -> tl.Array:
        inputs = np.zeros((len(values), self.width), np.float32)
        (offsets, scales, lows, highs), start = self.ramps, len(self.sources)
        with np.errstate(over="ignore"):
            inputs[:, :start] = ((values[:, self.sources] - offsets) / scales).clip(lows, highs)
        if len(columns := np.flatnonzero(self.categories)):
            counts, codes = self.categories[columns], values[:, columns]
            unseen, block = np.isnan(codes), inputs[:, start : start + counts.sum()]
            places = np.where(unseen, 0, codes).astype(np.intp) + (counts.cumsum() - counts)
            np.put_along_axis(block, places, 1, axis=1)
            if unseen.any():
                block[unseen.repeat(counts, axis=1)] = np.nan
        inputs[:, self.width - len(self.gappy) :] = np.isnan(values[:, self.gappy])
        return inputs


class _Ramp(NamedTuple):
    """One input made from a number x: (x - offset) / scale, clipped to [low, high]."""

    offset: float
    scale: float
    low: float
    high: float


def mean_and_scale(values: tl.Array) -> tuple[float, float]:
    """Return the mean and standard deviation, or for a constant a scale that suits its size."""
    size = float(np.abs(values).max(initial=0))
    if not size:
        return 0.0, 1.0
    relative = values / size  # Squares of very large or small numbers are out of range.
    deviation = float(relative.std())
    scale = deviation * size if deviation > 1e-14 else max(size, 1.0)
    return float(relative.mean()) * size, scale


def _ramps(column: tl.Array, bins: int) -> list[_Ramp]:
    """Return the standardised value, and a ramp across each quantile interval."""
    present = column[~np.isnan(column)]
    ramps = [_Ramp(*mean_and_scale(present), -_MOST_DEVIATIONS, _MOST_DEVIATIONS)]
    # Quantiles of the distinct values, since those of a column that is mostly 0 are mostly 0.
    distinct = np.unique(present)
    if (bins := min(bins, len(distinct) - 1)) > 1:
        knots = distinct[np.linspace(0, len(distinct) - 1, bins + 1).round().astype(np.intp)]
        ramps += [
            _Ramp(low, step / _RAMP_HEIGHT, 0.0, _RAMP_HEIGHT)
            for low, step in zip(knots, np.diff(knots), strict=False)
        ]
    return ramps
