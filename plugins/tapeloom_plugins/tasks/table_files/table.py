"""Deciding whether a column holds numbers, dates or text, and converting it."""

import datetime
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import date_spellings, number_spellings, sentinels, units
from tapeloom_plugins.tasks.table_files.cells import MISSING, PLACEHOLDERS, STATES, counted, shown
from tapeloom_plugins.tasks.table_files.columns import Cells, NamedColumns

Kind = Literal["number", "date", "text", "empty"]

_FEW = 10  # So few distinct values that they may be categories.
_SAMPLE = 1000
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+\d\d")
# A model's habits say by which rules its table was read. Those of release 0.1.0 were the first:
# they knew no units, states, sentinels, stamps with hours or offsets as zones.
RULES = 2


@attrs.define(eq=False, repr=False)
class Table(NamedColumns):
    """A table whose columns can be read as numbers, dates or text. Doing so may add to `notes`.

    Attributes:
        assumed: The `decimal` mark and the `day_first` order of the training file, which apply
            where neither the options nor the cells settle them, and this file's `separator`.
        zones: The time zone of each data frame column that had one. Its dates are in UTC.
        offsets: The same for text: each row's offset from UTC, once `dates` has found any.
    """

    assumed: Mapping[str, Any]
    zones: Mapping[str, datetime.tzinfo] = attrs.Factory(dict)
    offsets: dict[str, NDArray[np.timedelta64]] = attrs.field(init=False, factory=dict)
    _learned: dict[str, Any] = attrs.field(init=False, factory=dict)
    _habits_by_column: dict[str, dict[str | None, Any]] = attrs.field(init=False, factory=dict)
    # These two concern every column, so they are worked out once, when they are first needed.
    _categorical: set[str] | None = attrs.field(init=False, default=None)
    _evident_marks: set[str] | None = attrs.field(init=False, default=None)

    @property
    def first_rules(self) -> bool:
        """Whether the table is for a model of release 0.1.0, and so is read as it was then."""
        return bool(self.assumed["rules"] < RULES)

    def habits(self) -> dict[str, Any]:
        """Return plain data with which `read_table(like=)` reads later files the same way."""
        return {
            "names": self.names,
            "missing": list(self.options.missing),
            "not_missing": list(self.options.not_missing),
            "wide": self.options.wide,
            "rules": self.assumed["rules"],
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
        present = self.present(column)
        if self.first_rules or len(present) <= _FEW:  # Among so few, "unknown" is one more label.
            present = self._labels(column)
        if not present:
            return "empty"
        if len(present) > _FEW and self._have_one_measure(present):
            return "number"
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
        absent = MISSING.difference(keeping, self.options.not_missing).union(self.options.missing)
        distinct = [None if cell in absent else cell for cell in column.distinct]
        return np.array(distinct, object)[column.codes]

    def advice_on_missing(self, name: str) -> str:
        """Return a sentence, after a space, on a text such as NA that may be a label; or ""."""
        column = self.columns[name]
        marks = MISSING.difference([""], self.options.missing, self.options.not_missing)
        found = sorted(marks.intersection(column.distinct)) if isinstance(column, Cells) else []
        return f" If {found[0]} is a label, pass --not-missing {found[0]!r}." if found else ""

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
        if not self.first_rules:
            values[np.isin(values, self._sentinels(name, values))] = np.nan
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
        for code, cell in self.present(column).items():
            if (found := date_spellings.date_parts(cell)) is None:
                raise self._misfit(name, code, "a date such as 2024-01-31 or 31/01/2024 13:00")
            parts[code] = found
        if not self.first_rules and date_spellings.offsets_are_ends(parts.values()):
            parts = {code: found | {"zone": None} for code, found in parts.items()}
        day_first = self._day_first(name, parts)
        moments: list[Any] = [None] * len(column.distinct)
        for code, found in parts.items():
            moments[code] = date_spellings.to_datetime(found, day_first)
            if moments[code] is None:
                order = f" with the {'day' if day_first else 'month'} first" * ("first" in found)
                raise self._misfit(name, code, f"a real date{order}")
        if any(len(found["year"] or "") == 2 for found in parts.values()):
            self.note(f"{self.origin}, column {name!r}: two-digit years were read as 1969 to 2068.")
        if self.first_rules and any(map(date_spellings.offset_minutes, parts.values())):
            self.note(f"{self.origin}, column {name!r}: times with offsets were converted to UTC.")
        if not self.first_rules and any(found["zone"] for found in parts.values()):
            offsets = np.zeros(len(column.distinct), "m8[m]")
            offsets[list(parts)] = list(map(date_spellings.offset_minutes, parts.values()))
            self.offsets[name] = offsets[column.codes]
        return np.array(moments, "M8[us]")[column.codes]

    def check_digits(self, name: str) -> None:
        """Refuse a column of times such as 1.71452E+18, which is how spreadsheets damage them."""
        if isinstance(column := self.columns[name], Cells):
            cells = self.present(column)
            if 0 < len(cells) < len(self) / 2 and all(map(_ROUNDED.fullmatch, cells.values())):
                raise tl.UsageError(
                    f"{self._cell(name, min(cells))} is a time that lost its last digits, as when "
                    "a spreadsheet saves a long number. Export the file again."
                )

    def present(self, column: Cells) -> dict[int, str]:
        """Return the spellings that are values in a column of numbers or dates, by their codes."""
        absent = MISSING.union(PLACEHOLDERS, self.options.missing)
        return {
            code: cell
            for code, cell in enumerate(column.distinct)
            if cell not in absent and cell.lower() not in STATES
        }

    def _labels(self, column: Cells) -> dict[int, str]:
        absent = (MISSING | PLACEHOLDERS).difference(self.options.not_missing)
        absent = absent.union(self.options.missing)
        return {code: cell for code, cell in enumerate(column.distinct) if cell not in absent}

    def _have_one_measure(self, present: dict[int, str]) -> bool:
        """Say whether nearly all the cells are numbers, some with units that share a scale."""
        if self.first_rules:
            return False
        quantities = list(map(units.split_unit, present.values()))
        if not (found := {each.unit for each in quantities} - {""}):
            return False
        numbers = sum(number_spellings.is_number(each.number) for each in quantities)
        common = units.common_unit(quantities)
        return numbers > 0.9 * len(present) and all(units.factor(unit, common) for unit in found)

    def _sentinels(self, name: str, values: NDArray[np.float64]) -> list[float]:
        """Return the numbers that stand for no value here, and note any others that might."""
        kept = [number_spellings.parse_number(text, ".") for text in self.options.not_missing]
        marks = []
        for value in sorted({*self._habit("sentinels", name, ()), *sentinels.far_values(values)}):
            if value in kept or not len(rows := np.flatnonzero(values == value)):
                continue
            text = f"{value:.15g}"
            if sentinels.is_conventional(value):
                marks.append(value)
                self._learned.setdefault("sentinels", {})[name] = marks
                advice = f"It was read as empty, as with --missing={text}; see --not-missing."
            else:
                advice = f"If it means no value, pass --missing={text}."
            self.note(
                f"{self.where(rows[0], name)}: {text} lies far from the other values "
                f"({counted(len(rows), 'such row')}). {advice}"
            )
        return marks

    def _habit(self, key: str, name: str, default: Any) -> Any:
        """Return what training learned about a column, whose name may be spelled otherwise here."""
        if key not in self._habits_by_column:
            learned = self.assumed.get(key, {})
            self._habits_by_column[key] = {self.get(old): each for old, each in learned.items()}
        return self._habits_by_column[key].get(name, default)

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
        quantities = {code: units.split_unit(cell) for code, cell in self.present(column).items()}
        decimal = self._decimal(name, {code: each.number for code, each in quantities.items()})
        factors = self._factors(name, quantities)
        values = np.full(len(column.distinct), np.nan)
        for code, (number, unit, _) in quantities.items():
            if (value := number_spellings.parse_number(number, decimal)) is None:
                mark = f" with the decimal mark {decimal!r} (see --decimal)"
                raise self._misfit(
                    name, code, "a number" + mark * number_spellings.is_number(number)
                )
            # Rounded, so that 1.1 kW is 1100 W and not 1100.0000000000002.
            values[code] = value if factors[unit] == 1 else float(f"{value * factors[unit]:.15g}")
        for code, cell in self._labels(column).items():
            if cell.lower() in STATES:
                self.note(f"{self._cell(name, code)} was read as an empty cell, here and below.")
        return values[column.codes]

    def _factors(self, name: str, quantities: dict[int, units.Quantity]) -> dict[str, float]:
        """Return for each unit in a column what brings it to the column's scale."""
        codes = {each.unit: code for code, each in reversed(quantities.items()) if each.unit}
        factors = {"": 1.0}
        if not codes:
            return factors
        common = self._habit("units", name, None)
        if common is None:
            common = units.common_unit(quantities.values())
            suffixed = sum(bool(each.unit) for each in quantities.values())
            if common and 2 * suffixed < len(quantities):  # A slip such as 12x, among numbers.
                raise self._misfit(name, min(codes.values()), "a number")
        for unit, code in codes.items():
            if (factor := units.factor(unit, common)) is None:
                raise self._misfit(name, code, f"a number in {common}" if common else "a number")
            factors[unit] = factor
        self._learned.setdefault("units", {})[name] = common
        changed = [f"1 {unit} is {size:,.15g}" for unit, size in factors.items() if size != 1]
        said = [f"the numbers are in {common}"] * bool(common) + sorted(changed)
        self.note(f"{self.origin}, column {name!r}: {'; '.join(said)}.")
        return factors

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
            # 2024013113 is Unix seconds too, but a column of those is never all real stamps.
            readers = [date_spellings.dates_from_digits, date_spellings.dates_from_counts]
            readings = (read(values[present]) for read in readers[:: -1 if self.first_rules else 1])
            if (found := next(filter(None, readings), None)) is None:
                index = int(np.argmax(present))
                raise tl.UsageError(
                    f"{self.where(index, name)}: expected dates such as 2024-01-31, but the "
                    f"column holds numbers such as {values[index]:g}."
                )
            moments[present] = found.dates
            self.note(
                f"{self.origin}, column {name!r}: the numbers were read as {found.convention}."
            )
        return moments
