"""A series as it was recorded."""

import datetime
from collections.abc import Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import checked
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.forecast.zones import times_of_day, to_local


def _is_absent(cell: object) -> bool:
    try:
        return cell is None or cell is np.ma.masked or bool(cell != cell)
    except TypeError:  # pandas' NA is neither equal nor unequal to itself.
        return True


def _with_gaps(given: object) -> tl.Array:
    """Return a plain array, with NaN, NaT or None for each cell that is masked or missing."""
    if isinstance(given, list | tuple) and any(map(np.ma.isMaskedArray, given)):
        given = [cell.tolist() if np.ma.isMaskedArray(cell) else cell for cell in given]
    elif isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        kind, absent = given.dtype.kind, np.ma.getmaskarray(given)
        gap = np.nan if kind in "biufc" else given.dtype.type("NaT") if kind in "mM" else None
        given = np.where(absent, np.array(gap), given.data)
    array = np.asarray(given)
    if array.dtype.kind != "O":
        return array
    return np.where(np.vectorize(_is_absent, [bool])(array), np.array(None), array)


def _values(given: object) -> tl.Array:
    try:
        if (values := _with_gaps(given)).dtype.kind in "cmM":
            raise TypeError(f"it holds {values.dtype}")
        values = values.astype("float64", copy=False)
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


def _times(given: object) -> tl.Array | None:
    if given is None:
        return None
    zoned = hasattr(getattr(given, "dtype", None), "tz")  # pandas then gives them in UTC.
    try:
        times = np.asarray(given, "datetime64[us]") if zoned else _with_gaps(given)
        if times.dtype.kind == "O":
            times = np.vectorize(_without_zone, [object])(times)
        return times.astype("float64" if times.dtype.kind in "iuf" else "datetime64[us]")
    except (TypeError, ValueError, OverflowError) as error:
        raise tl.UsageError(f"Times must be numbers, datetimes or ISO dates: {error}.") from None


def _without_zone(time: object) -> object:
    if not isinstance(time, datetime.datetime) or time.tzinfo is None:
        return time
    return time.astimezone(datetime.UTC).replace(tzinfo=None)


def _zone_of(times: object) -> datetime.tzinfo | None:
    if isinstance(times, list | tuple) and times:
        return getattr(times[-1], "tzinfo", None)
    return getattr(getattr(times, "dtype", None), "tz", None)


def _covariates(given: object) -> dict[str, tl.Array]:
    if given is None:
        return {}
    try:
        columns = (
            given.items()
            if hasattr(given, "items")
            else enumerate(np.atleast_2d(_with_gaps(given).T))
        )
        return {str(key): _covariate(_with_gaps(column)) for key, column in columns}
    except (TypeError, ValueError) as error:
        raise tl.UsageError(f"A covariate must hold numbers or text: {error}.") from None


def _covariate(column: tl.Array) -> tl.Array:
    """Return floats with NaN for none, or text with "" for none."""
    if column.dtype.kind in "biuf":
        return column.astype("float64", copy=False)
    cells = column.tolist()
    if any(isinstance(cell, str) for cell in cells):
        return np.array(["" if cell is None else str(cell) for cell in cells], object)
    return np.array(cells, "float64")


@attrs.frozen(eq=False, init=False)
class Series(Picklable):
    """One quantity over time. Only `values` is needed.

    Attributes:
        values: (rows,), with NaN where there is none.
        times: Datetimes, ISO dates or numbers, in any order. By default a row is a step.
        covariates: Other columns, of numbers or text: a dict by name, or (rows, columns).
            A forecast reads them only up to its origin, unless `future` names them.
        name: What tells this series from others. By default, its place in the list.
        rows: The numbers by which to report the rows. By default they count from 0.
        zone: The time zone whose calendar days and months follow. By default, that of the times
            as they were given. `times` holds them in UTC.
    """

    values: tl.Array = attrs.field(converter=_values)
    times: tl.Array | None = attrs.field(default=None, converter=_times)
    covariates: Mapping[str, tl.Array] = attrs.field(default=None, converter=_covariates)
    name: str = attrs.field(default="", converter=str, kw_only=True)
    rows: tl.Array = attrs.field(converter=np.asarray, kw_only=True)
    zone: datetime.tzinfo | None = attrs.field(default=None, kw_only=True)

    def __init__(
        self,
        values: object,
        times: object = None,
        covariates: object = None,
        *,
        name: object = "",
        rows: object = attrs.NOTHING,
        zone: datetime.tzinfo | None = None,
    ) -> None:
        zone = checked("zone", zone, datetime.tzinfo | None) or _zone_of(times)
        self.__attrs_init__(values, times, covariates, name=name, rows=rows, zone=zone)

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


def on_local_calendar(series: Series) -> Series:
    """Return a series of days or longer steps, with the times that its zone's clocks show.

    One that keeps its time of day better in UTC, as if recorded there, loses its zone instead.
    """
    if series.zone is not None and series.times is not None and series.times.dtype.kind == "M":
        local = to_local(series.times, series.zone)
        if times_of_day(local) <= times_of_day(series.times):
            return attrs.evolve(series, times=local)
    return in_utc(series)


def in_utc(series: Series) -> Series:
    """Return the series without its zone."""
    return series if series.zone is None else attrs.evolve(series, zone=None)


def as_series(data: object) -> list[Series]:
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


def _one(data: object) -> Series:
    if isinstance(data, Series):
        return data
    index = getattr(data, "index", None)  # A pandas series may bring its dates.
    if index is not None and hasattr(index, "to_timestamp"):
        index = index.to_timestamp()
    return Series(data, index if hasattr(index, "tz") else None)
