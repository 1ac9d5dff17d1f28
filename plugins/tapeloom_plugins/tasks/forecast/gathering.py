"""Making one row for each step out of rows that come at times of their own."""

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.clock import Clock
from tapeloom_plugins.tasks.forecast.series import Series


def gathered(series: Series, clock: Clock, label: str) -> Series:
    """Return the series with a row for each step that has any, in time order.

    A step runs from its time up to the next step's, and goes by the first of its rows. The steps
    do not depend on where the series starts, so any cut of a log gives the same ones.
    """
    assert series.times is not None
    order = np.flatnonzero(~np.isnat(series.times))
    if not order.size:
        return series
    _refuse_several(series.times[order], series.values[order], label)
    order = order[np.argsort(series.times[order], kind="stable")]
    times, firsts = np.unique(clock.start_of_step(series.times[order]), return_index=True)

    def reduce(column: tl.Array) -> tl.Array:
        column, text = column[order], column.dtype.kind == "O"
        known = column != "" if text else ~np.isnan(column)
        if clock.gathering == "mean" and not text:
            counts = np.add.reduceat(known, firsts, dtype="float64")
            sums = np.add.reduceat(np.where(known, column, 0), firsts)
            means: tl.Array = sums / np.where(counts, counts, np.nan)
            return means
        latest = np.maximum.reduceat(np.where(known, np.arange(len(order)), 0), firsts)
        return column[np.maximum(latest, firsts)]

    return attrs.evolve(
        series,
        values=reduce(series.values),
        times=times,
        covariates={name: reduce(column) for name, column in series.covariates.items()},
        rows=series.rows[order][firsts],
    )


def _refuse_several(times: tl.Array, values: tl.Array, label: str) -> None:
    """Refuse several series in one, which gathering would blend without a trace."""
    order = np.argsort(times, kind="stable")
    ties = (times[order][1:] == times[order][:-1]) & (np.abs(np.diff(values[order])) > 0)
    # Logs that were put one after another cover the same time, so sorting shuffles them together.
    back, forward = times[1:] < times[:-1], times[1:] > times[:-1]
    turns = back if back.sum() < forward.sum() else forward
    logs = np.concatenate([[0], np.cumsum(turns)])[order]
    mixed = (np.diff(logs) != 0) & (np.diff(values[order]) != 0)
    if ties.sum() > len(times) / 3 or (turns.sum() < len(times) / 20 < mixed.sum() / 2):
        raise tl.UsageError(
            f"{label} covers the same period more than once, with other values. If there are "
            "several series, name their column with --series."
        )
