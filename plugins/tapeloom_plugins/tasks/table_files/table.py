"""Deciding whether a column holds numbers, dates or text, and converting it."""

import datetime
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import date_spellings, number_spellings
from tapeloom_plugins.tasks.table_files.cells import MISSING, PLACEHOLDERS, shown
from tapeloom_plugins.tasks.table_files.columns import Cells, NamedColumns

Kind = Literal["number", "date", "text", "empty"]

_FEW = 10  # So few distinct values that they may be categories.
_SAMPLE = 1000


@attrs.define(eq=False, repr=False)
class Table(NamedColumns):
    """A table whose columns can be read as numbers, dates or text. Doing so may add to `notes`.

    Attributes:
        assumed: The `decimal` mark and the `day_first` order of the training file, which apply
            where neither the options nor the cells settle them, and this file's `separator`.
        zones: The time zone of each data frame column that had one. Its dates are in UTC.
    """

    assumed: Mapping[str, Any]
    zones: Mapping[str, datetime.tzinfo] = attrs.Factory(dict)
    _learned: dict[str, Any] = attrs.field(init=False, factory=dict)
    # These two concern every column, so they are worked out once, when they are first needed.
    _categorical: set[str] | None = attrs.field(init=False, default=None)
    _evident_marks: set[str] | None = attrs.field(init=False, default=None)

    def habits(self) -> dict[str, Any]:
        """Return plain data with which `read_table(like=)` reads later files the same way."""
        return {
            "names": self.names,
            "missing": list(self.options.missing),
            "encoding": self.options.encoding,
            "separator": self.assumed.get("separator"),
            **self._learned,
        }

    def kind(self, name: str) -> Kind:
        """Say what a column holds. A few stray words among numbers don't make it text."""
        column = self.columns[name]
        if self._categorical is None:
            self._categorical = set(map(self.find, self.options.categorical))
        if name in self._categorical:
            return "text"
        if not isinstance(column, Cells):
            if column.dtype.kind == "b":
                return "text"
            if np.isnan(column).all():
                return "empty"
            return "date" if column.dtype.kind == "M" else "number"
        present = self._present(column)
        if not present:
            return "empty"
        counts = np.bincount(column.codes)
        total = counts[list(present)].sum()
        for kind, fits in (
            ("number", number_spellings.is_number),
            ("date", date_spellings.date_parts),
        ):
            strays = [code for code, cell in present.items() if not fits(cell)]
            share = counts[strays].sum() / total
            if share > 0.5:
                continue
            levels = len(present) <= _FEW and (counts[strays] > 1).all()  # As in 1, 2, "3+".
            if not strays or not (levels or (len(strays) > _FEW and share > 0.1)):
                return "number" if kind == "number" else "date"
            self.note(
                f"{self._cell(name, strays[0])} is not a {kind}, and there are more like it, "
                f"so the column was read as categories. If it means no value, pass --missing."
            )
        return "text"

    def texts(self, name: str, *, keeping: Collection[str] = ()) -> NDArray[np.object_]:
        """Return a column as it is spelled, with None where a value is missing.

        `keeping` are texts that usually mean no value, but that are values in this column.
        """
        column = self.columns[name]
        if not isinstance(column, Cells):
            texts = np.array([str(value).removesuffix(".0") for value in column], object)
            texts[np.isnan(column)] = None
            return texts
        absent = MISSING.difference(keeping).union(self.options.missing)
        distinct = [None if cell in absent else cell for cell in column.distinct]
        return np.array(distinct, object)[column.codes]

    def originals(self, name: str) -> dict[str, Any]:
        """Return each of a column's texts with the value that it stands for.

        That is a data frame's own value, or in a file an int if it is spelled as one.
        """
        column, found = self.columns[name], {}
        source = column.source if isinstance(column, Cells) else column
        for text, row in {text: row for row, text in enumerate(self.texts(name))}.items():
            if text is None:
                continue
            if source is None:
                value = int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
            else:
                value = source[row].item() if isinstance(source[row], np.generic) else source[row]
            found[text] = value if type(value) in (bool, int, float, str) else text
        return found

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Return a column as finite numbers, with NaN where a value is missing."""
        column = self.columns[name]
        marks = [number_spellings.parse_number(text, ".") for text in self.options.missing]
        if isinstance(column, Cells):
            values = self._parse_numbers(name, column)
        elif column.dtype.kind == "M":
            raise tl.UsageError(f"{self.origin}, column {name!r} holds dates, not numbers.")
        else:
            values = column.astype(np.float64)
        values[np.isin(values, [mark for mark in marks if mark is not None])] = np.nan
        if len(infinite := np.flatnonzero(np.isinf(values))):
            text = self.texts(name)[infinite[0]]
            raise tl.UsageError(
                f"{self.where(infinite[0], name)}: {shown(text)} is not a finite number. "
                f"Correct it, or pass --missing={shown(text)} to read it as an empty cell."
            )
        return values

    def dates(self, name: str) -> NDArray[np.datetime64]:
        """Return a column as `datetime64[us]`, with NaT where a value is missing."""
        column = self.columns[name]
        if not isinstance(column, Cells) and column.dtype.kind == "M":
            return column.astype("M8[us]")
        if not isinstance(column, Cells) or self.kind(name) == "number":
            return self._dates_from_numbers(name)
        parts = {}
        for code, cell in self._present(column).items():
            if (found := date_spellings.date_parts(cell)) is None:
                raise self._misfit(name, code, "a date such as 2024-01-31 or 31/01/2024 13:00")
            parts[code] = found
        day_first = self._day_first(name, parts)
        moments: list[Any] = [None] * len(column.distinct)
        for code, found in parts.items():
            moments[code] = date_spellings.to_datetime(found, day_first)
            if moments[code] is None:
                order = f" with the {'day' if day_first else 'month'} first" * ("first" in found)
                raise self._misfit(name, code, f"a real date{order}")
        if any(len(found["year"] or "") == 2 for found in parts.values()):
            self.note(f"{self.origin}, column {name!r}: two-digit years were read as 1969 to 2068.")
        if any((found["zone"] or "").strip("+-:0zutcgm") for found in parts.values()):
            self.note(f"{self.origin}, column {name!r}: times with offsets were converted to UTC.")
        return np.array(moments, "M8[us]")[column.codes]

    def _present(self, column: Cells) -> dict[int, str]:
        absent = MISSING.union(PLACEHOLDERS, self.options.missing)
        return {code: cell for code, cell in enumerate(column.distinct) if cell not in absent}

    def _cell(self, name: str, code: int) -> str:
        column = self.columns[name]
        assert isinstance(column, Cells)
        index = int(np.argmax(column.codes == code))
        return f"{self.where(index, name)}: {shown(column.distinct[code])}"

    def _misfit(self, name: str, code: int, expected: str) -> tl.UsageError:
        return tl.UsageError(
            f"{self._cell(name, code)} is not {expected}. Correct it, or pass it to --missing "
            f"to read it as an empty cell. To train on the column as labels, pass "
            f"--categorical {name!r}."
        )

    def _parse_numbers(self, name: str, column: Cells) -> NDArray[np.float64]:
        present = self._present(column)
        decimal = self._decimal(name, present)
        values = np.full(len(column.distinct), np.nan)
        for code, cell in present.items():
            if (value := number_spellings.parse_number(cell, decimal)) is None:
                mark = f" with the decimal mark {decimal!r} (see --decimal)"
                raise self._misfit(name, code, "a number" + mark * number_spellings.is_number(cell))
            values[code] = value
        return values[column.codes]

    def _decimal(self, name: str, present: dict[int, str]) -> str:
        """Return the decimal mark of a column.

        The first of these that tells decides: `--decimal`, the column's own cells, the other
        columns, and the training file.
        """
        marked = {
            code: cell
            for code, cell in present.items()
            if ("." in cell or "," in cell) and number_spellings.is_number(cell)
        }
        if not marked:
            return "."
        mark = self.options.decimal or next(
            filter(None, map(number_spellings.evident_decimal, marked.values())), None
        )
        if mark is None:
            mark = self._shared_decimal() or self.assumed.get("decimal")
        code, cell = next(iter(marked.items()))
        if mark is None and "," not in cell and self.assumed.get("separator") != ";":
            mark = "."
        if mark is None:
            raise tl.UsageError(
                f"{self._cell(name, code)} could be "
                f"{number_spellings.parse_number(cell, '.'):g} or "
                f"{number_spellings.parse_number(cell, ','):g}. Name the decimal mark with "
                f"--decimal . or --decimal ,"
            )
        self._learned["decimal"] = mark
        return mark

    def _shared_decimal(self) -> str | None:
        """Return the decimal mark that the table's cells show, unless they show both or none."""
        if self._evident_marks is None:
            columns = [column for column in self.columns.values() if isinstance(column, Cells)]
            cells = {cell for column in columns for cell in column.distinct[:_SAMPLE]}
            self._evident_marks = set(filter(None, map(number_spellings.evident_decimal, cells)))
        return min(self._evident_marks) if len(self._evident_marks) == 1 else None

    def _day_first(self, name: str, parts: dict[int, date_spellings.Parts]) -> bool:
        unordered = {code: found for code, found in parts.items() if "first" in found}
        if not unordered:
            return True
        order = self.options.day_first
        if order is None:
            evidence = map(date_spellings.evident_order, unordered.values())
            order = next((found for found in evidence if found is not None), None)
        if order is None:
            doubtful = [
                code
                for code, found in unordered.items()
                if found["mark"] != "." and int(found["first"] or 0) != int(found["next"] or 0)
            ]
            if not doubtful:  # Nobody puts the month first between dots.
                return True
            if (order := self.assumed.get("day_first")) is None:
                raise tl.UsageError(
                    f"{self._cell(name, doubtful[0])} could have the day or the month first, "
                    f"and no other row tells. Pass --day-first or --month-first."
                )
            self.note(
                f"{self._cell(name, doubtful[0])} was read with the {'day' if order else 'month'} "
                f"first, as in training. --day-first or --month-first says otherwise."
            )
        self._learned["day_first"] = order
        return order

    def _dates_from_numbers(self, name: str) -> NDArray[np.datetime64]:
        values = self.numbers(name)
        present = ~np.isnan(values)
        moments = np.full(len(values), "NaT", "M8[us]")
        if present.any():
            if (found := date_spellings.dates_from_numbers(values[present])) is None:
                index = int(np.argmax(present))
                raise tl.UsageError(
                    f"{self.where(index, name)}: expected dates such as 2024-01-31, but the "
                    f"column holds numbers such as {values[index]:g}."
                )
            moments[present] = found[0]
            self.note(f"{self.origin}, column {name!r}: the numbers were read as {found[1]}.")
        return moments
