"""Wide tables, in which each row is a series and the headings are its times."""

import collections
import re
from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import counted, fold, spelled
from tapeloom_plugins.tasks.table_files.columns import Cells
from tapeloom_plugins.tasks.table_files.date_spellings import date_parts
from tapeloom_plugins.tasks.table_files.number_spellings import is_number
from tapeloom_plugins.tasks.table_files.table import Table
from tapeloom_plugins.tasks.table_files.units import split_unit

TIME, VALUE = "time", "value"
_NUMBERED = re.compile(r"(\D*)(\d+)(?:\.0+)?(?: ?\[.*\])?")  # 1960, Y1960, d_7, 1960 [YR1960]


def time_headings(headings: Sequence[str]) -> dict[str, str]:
    """Return each heading that is a time, with that time: the largest group that look alike."""
    groups: dict[str | None, dict[str, str]] = collections.defaultdict(dict)
    for heading in headings:
        if date_parts(heading):
            groups[None][heading] = heading
        elif found := _NUMBERED.fullmatch(heading):
            groups[found[1]][heading] = found[2]
    return max(groups.values(), key=len, default={})


def lengthened(table: Table) -> Table:
    """Return a table with a row for each series and time, and the columns `time` and `value`.

    Its first column tells the series apart. A series runs from its first value to its last.
    """
    # A column without a heading goes by its position, which is no time.
    named = [name for at, name in enumerate(table.names) if name != str(at)]
    times = time_headings(named)
    if len(times) < len(numbered := time_headings(table.names)) / 2:
        times = numbered
    if table.names[0] in times and not _has_numbers(table, table.names[0]):  # As V1 may name ids.
        del times[table.names[0]]
    if len(times) < 2:
        raise tl.UsageError(
            f"With --wide the headings should be times, such as 2023 or 2024-01, but those of "
            f"{table.origin} are {table.names!r:.200}. Leave out --wide, or see --skip-rows."
        )
    values = _joined(table, list(times))
    if isinstance(values, Cells):
        present = np.isin(values.codes, list(table.present(values)))
    else:
        present = ~np.isnan(values)
    present = present.reshape(len(table), len(times))
    begun, lasting = (np.logical_or.accumulate(p, axis=1) for p in (present, present[:, ::-1]))
    kept = np.flatnonzero(begun & lasting[:, ::-1])
    if not kept.size:
        raise tl.UsageError(f"{table.origin} has no value under any of its times.")
    if len(empty := np.flatnonzero(~present.any(axis=1))):
        table.note(
            f"{table.where(empty[0])} has no values, so it is left out "
            f"({counted(len(empty), 'such row')})."
        )
    rows, places = np.divmod(kept, len(times))
    columns = {name: _taken(column, rows) for name, column in _labels(table, times).items()}
    columns |= {TIME: Cells(list(times.values()), places), VALUE: _taken(values, kept)}
    return attrs.evolve(table, columns=columns, rows=table.rows[rows])


def _has_numbers(table: Table, name: str) -> bool:
    """Say whether a column holds any number, or else nothing at all."""
    column = table.columns[name]
    cells = table.present(column).values() if isinstance(column, Cells) else ()
    return not cells or any(is_number(split_unit(cell).number) for cell in cells)


def _labels(table: Table, times: dict[str, str]) -> dict[str, Cells | tl.Array]:
    """Return the columns that are not times, led by one in which every row differs."""
    names = [name for name in table.names if name not in times]
    labels = {
        f"{name} (2)" if fold(name) in (TIME, VALUE) else name: table.columns[name]
        for name in names
    }
    first = table.names.index(next(iter(times)))
    leading = dict(zip(labels, names[: first or None], strict=False))
    texts = {label: table.texts(name, keeping=["NA"]) for label, name in leading.items()}
    # Measurements, such as a latitude, make poor names.
    texts = {label: cells for label, cells in texts.items() if not any(map(_is_decimal, cells))}
    joined = [" / ".join(filter(None, row)) for row in zip(*texts.values(), strict=True)]
    if len(set(joined) - {""}) < len(table):
        joined = [f"{table.row_word} {row}" for row in table.rows]
    labels[whole := " / ".join([*texts, "series"])] = Cells(joined, np.arange(len(table)))
    unique = (label for label, cells in texts.items() if len(set(cells) - {None}) == len(table))
    return {(chosen := next(unique, whole)): labels[chosen]} | labels


def _is_decimal(text: str | None) -> bool:
    return text is not None and not text.isdigit() and is_number(text)


def _joined(table: Table, names: list[str]) -> Cells | tl.Array:
    """Return the cells of these columns as one column, row after row."""
    columns = [table.columns[name] for name in names]
    if len(arrays := [c for c in columns if not isinstance(c, Cells)]) == len(columns):
        return np.column_stack(arrays).astype("float64").ravel()
    distinct: dict[str, int] = {}
    codes = []
    for column in columns:
        if not isinstance(column, Cells):
            column = Cells(list(map(spelled, column.tolist())), np.arange(len(column)))
        own = np.array([distinct.setdefault(text, len(distinct)) for text in column.distinct])
        codes.append(own[column.codes])
    return Cells(list(distinct), np.column_stack(codes).ravel())


def _taken(column: Cells | tl.Array, rows: tl.Array) -> Cells | tl.Array:
    if not isinstance(column, Cells):
        return column[rows]
    used, codes = np.unique(column.codes[rows], return_inverse=True)
    return Cells([column.distinct[code] for code in used], codes)
