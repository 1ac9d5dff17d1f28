"""Numbers such as -999, which loggers and weather services write where they have no value."""

import re

import numpy as np
from numpy.typing import NDArray

from tapeloom_plugins.tasks.table_files.dialect import ColumnDialect

USUAL = (
    *(-99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -9999.99),
    *(-32_768, -99_999, -999_999, -9_999_999),
)
_FEWEST_OTHERS = 10
_MOST = 3  # Some services have a code for each reason, such as -999 and -888.


def far_values(values: NDArray[np.float64]) -> list[float]:
    """Return the extremes that recur, and lie further from the other values than those spread.

    Zero is never one: it is how a closed shop or a dark solar panel really reads. A number such
    as -999 is far enough if no other is even half as low.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    lowest = distinct[:1].tolist() if len(distinct) > 1 and counts[0] > 1 else []
    marks = [value for value in lowest if is_conventional(value) and distinct[1] > value / 2]
    if len(distinct) <= _FEWEST_OTHERS:
        return marks
    low, high = distinct[_MOST], distinct[-1 - _MOST]
    reach = high - low
    rest = distinct[(low - reach <= distinct) & (distinct <= high + reach)]
    distance = np.maximum(rest[0] - distinct, distinct - rest[-1])
    found: list[float] = distinct[(distance > reach) & (counts > 1) & (distinct != 0)].tolist()
    return sorted({*marks, *found})


def is_conventional(value: float) -> bool:
    """Say whether a number is minus a run of nines. A high one may be a cap, as on incomes."""
    return value in USUAL or bool(re.fullmatch(r"-99+(\.9+)?|-9\.99+", f"{value:.15g}"))


def floor_of(values: NDArray[np.float64]) -> float:
    """Return the highest of the usual sentinels that these values could not come near."""
    real = values[np.isfinite(values) & ~np.isin(values, USUAL)]
    if not real.size:
        return -np.inf
    low, high = float(real.min()), float(real.max())
    limit = max(-high, -999) if low >= 0 else low - max(high - low, -low)
    return max((mark for mark in USUAL if mark <= limit), default=-np.inf)


def marks(column: ColumnDialect) -> list[float]:
    """Return a column's sentinels: those that training found, and the usual ones from its floor."""
    floor = column.get("floor", -np.inf)
    return sorted({*column.get("sentinels", ()), *(mark for mark in USUAL if mark <= floor)})
