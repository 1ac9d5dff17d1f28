"""Making a `Table` of a file or a data frame."""

import collections
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom.extend import import_extra
from tapeloom_plugins.tasks.shared.decoding import decode, refuse_binary
from tapeloom_plugins.tasks.table_files.cells import Row, counted, spelled, tidy
from tapeloom_plugins.tasks.table_files.columns import Cells
from tapeloom_plugins.tasks.table_files.dialect import RULES, Dialect, upgraded
from tapeloom_plugins.tasks.table_files.layout import find_table
from tapeloom_plugins.tasks.table_files.options import ReadingOptions
from tapeloom_plugins.tasks.table_files.splitting import split
from tapeloom_plugins.tasks.table_files.table import Table
from tapeloom_plugins.tasks.table_files.wide import lengthened
from tapeloom_plugins.tasks.table_files.workbook import read_sheet

if TYPE_CHECKING:
    import pandas

_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_table(
    source: object,
    options: ReadingOptions | None = None,
    like: Mapping[str, object] | None = None,
    *,
    named: Sequence[str] = (),
    labels: Iterable[str] = (),
) -> Table:
    """Read a CSV or xlsx file, or whatever makes a `pandas.DataFrame`.

    `like` is the `dialect` of an earlier file. What was decided there holds here too.
    `named` are columns that the user asked for, which tell the header from rows that look like it.
    `labels` are the categories of training, which tell data from titles and totals.
    """
    if isinstance(source, Table):
        return source
    import_extra("pandas", "tables", "Reading a table")
    trained = upgraded(like) if like else Dialect()
    options = _with_dialect(options or ReadingOptions(), trained)
    if options.wide:  # The names that training saw are those of the long table.
        trained, named = trained and trained | {"names": []}, ()
    if isinstance(source, str | os.PathLike):
        table = _read_file(os.fspath(source), options, trained, named, labels)
    else:
        table = _read_frame(source, options, trained)
    known = trained.get("names", ())
    if not table.has_header and len(known) == len(table.names):
        table = attrs.evolve(table, columns=dict(zip(known, table.columns.values(), strict=True)))
    if options.wide:
        table = lengthened(table)
    for name in options.categorical:
        table.find(name)
    table.dialect |= Dialect(
        rules=RULES,
        names=table.names,
        missing=list(options.missing),
        not_missing=list(options.not_missing),
        wide=options.wide,
        decimal=options.decimal,
        day_first=options.day_first,
    )
    return table


def _with_dialect(options: ReadingOptions, like: Dialect) -> ReadingOptions:
    """Add what the user said in training, unless they now say the opposite."""
    missing, kept = {*options.missing}, {*options.not_missing}
    return attrs.evolve(
        options,
        missing=sorted(missing | {*like.get("missing", ())} - kept),
        not_missing=sorted(kept | {*like.get("not_missing", ())} - missing),
        wide=options.wide or like.get("wide", False),
    )


def _read_file(
    path: str,
    options: ReadingOptions,
    like: Dialect,
    named: Sequence[str],
    labels: Iterable[str],
) -> Table:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise tl.FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    notes: list[str] = []
    skip, separator, sheet, code_page = options.skip_rows or 0, None, None, None
    if data.startswith(_OLD_OFFICE):
        raise tl.FileError(
            f"{path} is an xls file or has a password. Save it as CSV or as plain xlsx."
        )
    if data.startswith(_ZIP):
        rows, sheet = read_sheet(data, options.sheet, like.get("sheet"), path, notes)
        rows = [row for row in rows if row.line > skip]
    else:
        text, code_page, note = decode(data, path, options.encoding, usual=like.get("encoding"))
        refuse_binary(text, path)
        notes += filter(None, [note])
        # Joining files can leave a second byte order mark, and DOS ends a file with Ctrl-Z.
        text = text.removeprefix("\ufeff").removesuffix("\x1a")
        rows, separator = split(text, options.separator, like.get("separator"), skip, path)
    known = like.get("names", ())
    header, body, footer = find_table(rows, options, like, named, labels, path, notes)
    _note_empty_rows(rows, body, path, notes)
    encoding = code_page or options.encoding
    texts = list(zip(*(row.cells for row in body), strict=False))
    # A separator at the end of every row makes a column with no name and no values.
    expected = max(at + 1 for at, name in enumerate(header) if name) if header else len(known)
    while len(texts) > max(1, expected) and not any(texts[-1]):
        texts.pop()
    if not header and not known:
        notes.append(f"{path} has no header, so its columns go by position, 0 to {len(texts) - 1}.")
    names = _unique_names([*(header or ()), *[""] * len(texts)][: len(texts)], path, notes)
    columns = [_cells(np.array(cells, object)) for cells in texts]
    return Table(
        origin=path,
        columns=dict(zip(names, columns, strict=True)),
        rows=np.array([row.line for row in body]),
        row_word="line" if separator else "row",
        has_header=bool(header),
        options=options,
        notes=notes,
        dialect=Dialect(
            columns={}, encoding=encoding, separator=separator, sheet=sheet, footer=footer
        ),
        trained=like,
    )


def _note_empty_rows(rows: list[Row], body: list[Row], origin: str, notes: list[str]) -> None:
    first, last = body[0].line, body[-1].line
    if empty := [line for line, cells in rows if first < line < last and not any(cells)]:
        notes.append(
            f"{origin}: left out {counted(len(empty), 'empty row')}, the first on line {empty[0]}."
        )


def _read_frame(given: object, options: ReadingOptions, like: Dialect) -> Table:
    import pandas

    source = _with_gaps(given)
    one_row = isinstance(source, Mapping) and all(map(pandas.api.types.is_scalar, source.values()))
    try:
        frame = pandas.DataFrame([source] if one_row and source else source)
    except (TypeError, ValueError) as error:
        raise tl.UsageError(
            f"A table should be a path, a DataFrame, a dict of columns or a list of rows, "
            f"but this {type(source).__name__} is none of them ({error})."
        ) from error
    if isinstance(frame.index, pandas.DatetimeIndex | pandas.PeriodIndex):
        frame = frame.reset_index(allow_duplicates=True)
    if frame.empty:
        raise tl.UsageError(f"The table has no data: its shape is {frame.shape}.")
    origin = "The table"
    notes: list[str] = []
    names = _unique_names([tidy(str(name)) for name in frame.columns], origin, notes)
    columns = [_from_series(series) for _, series in frame.items()]
    labelled = [
        name
        for name, dtype in zip(names, frame.dtypes, strict=True)
        if isinstance(dtype, pandas.CategoricalDtype)
    ]
    return Table(
        origin=origin,
        columns=dict(zip(names, columns, strict=True)),
        rows=np.arange(len(frame)),
        row_word="row",
        has_header=not frame.columns.equals(pandas.RangeIndex(len(names))),
        options=attrs.evolve(options, categorical=[*options.categorical, *labelled]),
        notes=notes,
        dialect=Dialect(columns={}, separator=None, footer=[]),
        trained=like,
        zones={
            name: dtype.tz
            for name, dtype in zip(names, frame.dtypes, strict=True)
            if isinstance(dtype, pandas.DatetimeTZDtype)
        },
    )


def _with_gaps(source: Any) -> Any:
    """Put None for each masked cell of rows or columns, since pandas would drop some masks."""
    if isinstance(source, np.ma.MaskedArray):
        if source.dtype.names:
            return {name: _with_gaps(source[name]) for name in source.dtype.names}
        if not np.ma.is_masked(source):
            return source.data
        return (source.astype("M8[us]") if source.dtype.kind == "M" else source).tolist()
    if isinstance(source, dict):
        return {name: _with_gaps(cells) for name, cells in source.items()}
    if type(source) in (list, tuple):
        nested = np.ma.MaskedArray, dict, list, tuple
        if any(issubclass(kind, nested) for kind in set(map(type, source))):
            return type(source)(map(_with_gaps, source))
    return source


def _from_series(series: "pandas.Series[Any]") -> Cells | tl.Array:
    import pandas

    if isinstance(series.dtype, pandas.PeriodDtype):
        series = series.dt.to_timestamp()
    if isinstance(series.dtype, pandas.DatetimeTZDtype):
        series = series.dt.tz_convert(None)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufM":
        return np.asarray(series)
    absent = series.isna().to_numpy()
    texts = ["" if gap else spelled(value) for value, gap in zip(series.array, absent, strict=True)]
    return attrs.evolve(_cells(np.array(texts, object)), source=series.array)


def _cells(texts: NDArray[np.object_]) -> Cells:
    import pandas

    codes, distinct = pandas.factorize(texts)
    return Cells(distinct.tolist(), codes)


def _unique_names(header: Sequence[str], origin: str, notes: list[str]) -> list[str]:
    names: dict[str, None] = {}
    repeats, noted = collections.Counter[str](), set[str]()
    for position, written in enumerate(header):
        name = base = " ".join(written.split()) or str(position)
        while name in names:
            repeats[base] += 1
            name = f"{base} ({repeats[base] + 1})"
        if name != base and base not in noted:
            noted.add(base)
            notes.append(f"{origin} repeats the name {base!r}, so column {position} is {name!r}.")
        names[name] = None
    return list(names)
