"""A series as it was recorded."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Picklable


def _unmasked(given: Any) -> Any:
    """Put NaN where a masked array hides a number."""
    masked = isinstance(given, np.ma.MaskedArray) and given.dtype.kind in "biuf"
    return given.astype("float64").filled(np.nan) if masked else given


def _values(given: Any) -> tl.Array:
    try:
        if np.asarray(given).dtype.kind in "cmM":
            raise TypeError(f"it holds {np.asarray(given).dtype}")
        values = np.asarray(_unmasked(given), "float64")
    except (TypeError, ValueError) as error:
        raise tl.UsageError(f"A series must hold numbers, with NaN for none: {error}.") from None
    if values.ndim == 2 and values.shape[1] == 1:
        return values[:, 0]
    if values.ndim != 1 or not values.size:
        raise tl.UsageError(
            f"A series must have shape (rows,), with at least one row, but has {values.shape}. "
            "Give several series as a list, and covariates as Series(values, covariates=...)."
        )
    return values


def _times(given: Any) -> tl.Array | None:
    if given is None:
        return None
    zoned = hasattr(getattr(given, "dtype", None), "tz")  # pandas then gives them in UTC.
    times = np.asarray(given, "datetime64[us]" if zoned else None)
    try:
        return times.astype("float64" if times.dtype.kind in "iuf" else "datetime64[us]")
    except (TypeError, ValueError) as error:
        raise tl.UsageError(f"Times must be numbers, datetimes or ISO dates: {error}.") from None


def _covariates(given: Any) -> dict[str, tl.Array]:
    if given is None:
        return {}
    if not hasattr(given, "items"):
        given = dict(enumerate(np.atleast_2d(np.asarray(_unmasked(given)).T)))
    return {str(key): _covariate(np.asarray(_unmasked(column))) for key, column in given.items()}


def _covariate(column: tl.Array) -> tl.Array:
    """Return floats with NaN for none, or text with "" for none."""
    if column.dtype.kind in "biuf":
        return column.astype("float64", copy=False)
    cells = [None if cell is None or cell != cell else cell for cell in column.tolist()]
    if any(isinstance(cell, str) for cell in cells):
        return np.array(["" if cell is None else str(cell) for cell in cells], object)
    try:
        return np.array(cells, "float64")
    except (TypeError, ValueError) as error:
        raise tl.UsageError(f"A covariate must hold numbers or text: {error}.") from None


@attrs.frozen(eq=False)
class Series(Picklable):
    """One quantity over time. Only `values` is needed.

    Attributes:
        values: (rows,), with NaN where there is none.
        times: Datetimes, ISO dates or numbers, in any order. By default a row is a step.
        covariates: Other columns, of numbers or text: a dict by name, or (rows, columns).
            A forecast reads them only up to its origin.
        name: What tells this series from others. By default, its place in the list.
        rows: The numbers by which to report the rows. By default they count from 0.
    """

    values: tl.Array = attrs.field(converter=_values)
    times: tl.Array | None = attrs.field(default=None, converter=_times)
    covariates: Mapping[str, tl.Array] = attrs.field(default=None, converter=_covariates)
    name: str = attrs.field(default="", converter=str, kw_only=True)
    rows: tl.Array = attrs.field(converter=np.asarray, kw_only=True)

    @rows.default
    def _count_from_zero(self) -> tl.Array:
        return np.arange(len(self.values))

    def __attrs_post_init__(self) -> None:
        others = [("times", self.times), ("rows", self.rows), *self.covariates.items()]
        for name, column in others:
            if column is not None and column.shape != self.values.shape:
                raise tl.UsageError(
                    f"{name!r} must have the shape of the values, {self.values.shape}, "
                    f"but has {column.shape}."
                )


def as_series(data: Any) -> list[Series]:
    """Accept an array, a `Series`, or a list or a dict of either."""
    if isinstance(data, Mapping):
        many = [attrs.evolve(_one(item), name=name) for name, item in data.items()]
    elif isinstance(data, list | tuple) and any(isinstance(x, Series) or np.ndim(x) for x in data):
        many = [_one(item) for item in data]
        if len(many) > 1:
            many = [attrs.evolve(one, name=one.name or place) for place, one in enumerate(many)]
    else:
        many = [_one(data)]
    names = [series.name for series in many]
    if not names or len(set(names)) < len(names):
        raise tl.UsageError(f"Expected series with different names, but got {names!r:.200}.")
    if len({None if one.times is None else one.times.dtype for one in many}) > 1:
        raise tl.UsageError("Either every series has dates, or numbers for times, or no times.")
    return many


def _one(data: Any) -> Series:
    if isinstance(data, Series):
        return data
    index: Any = getattr(data, "index", None)  # A pandas series may bring its dates.
    if hasattr(index, "to_timestamp"):
        index = index.to_timestamp()
    return Series(data, index if hasattr(index, "tz") else None)
