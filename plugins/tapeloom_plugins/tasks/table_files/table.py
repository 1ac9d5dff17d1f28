"""Deciding whether a column holds numbers, dates or text, and converting dates."""

import datetime
import re
from collections.abc import Mapping
from typing import Literal

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import date_spellings, number_spellings
from tapeloom_plugins.tasks.table_files.columns import Cells
from tapeloom_plugins.tasks.table_files.number_columns import NumberColumns

Kind = Literal["number", "date", "text", "empty"]

_FEW = 10  # So few distinct values that they may be categories.
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+\d\d")


@attrs.define(eq=False, repr=False)
class Table(NumberColumns):
    """A table whose columns can be read as numbers, dates or text. Doing so may add to `notes`.

    Attributes:
        zones: The time zone of each data frame column that had one. Its dates are in UTC.
        offsets: The same for text: each row's offset from UTC, once `dates` has found any.
    """

    zones: Mapping[str, datetime.tzinfo] = attrs.Factory(dict)
    offsets: dict[str, NDArray[np.timedelta64]] = attrs.field(init=False, factory=dict)
    _kinds: dict[str, Kind] = attrs.field(init=False, factory=dict)
    _categorical: set[str] | None = attrs.field(init=False, default=None)

    def kind(self, name: str) -> Kind:
        """Say what a column holds. A few stray words among numbers don't make it text."""
        if name not in self._kinds:
            self._kinds[name] = self._find_kind(name)
        return self._kinds[name]

    def _find_kind(self, name: str) -> Kind:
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
        if len(present) <= _FEW:  # Among so few, "unknown" is one more label.
            present = self._labels(column)
        if not present:
            return "empty"
        if len(present) > _FEW and self._have_one_measure(present):
            return "number"
        if " day" in next(iter(present.values())) and self.holds_durations(name):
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
        if ends := [code for code, found in parts.items() if (found["zone"] or "")[:1] == "-"]:
            evident = date_spellings.offsets_are_ends(parts.values())
            are_ends = self._decided(name).setdefault("has_intervals", evident)
            parts |= {code: parts[code] | {"zone": None} for code in ends if are_ends}
        day_first = self._day_first(name, parts)
        moments: list[datetime.datetime | None] = [None] * len(column.distinct)
        for code, found in parts.items():
            moments[code] = date_spellings.to_datetime(found, day_first)
            if moments[code] is None:
                order = f" with the {'day' if day_first else 'month'} first" * ("first" in found)
                raise self._misfit(name, code, f"a real date{order}")
        if any(len(found["year"] or "") == 2 for found in parts.values()):
            self.note(f"{self.origin}, column {name!r}: two-digit years were read as 1969 to 2068.")
        if any(found["zone"] for found in parts.values()):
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

    def _day_first(self, name: str, parts: dict[int, date_spellings.Parts]) -> bool:
        unordered = {code: found for code, found in parts.items() if "first" in found}
        if not unordered:
            return True
        evidence = {code: date_spellings.evident_order(found) for code, found in unordered.items()}
        known = (self.options.day_first, *evidence.values())
        order = next((found for found in known if found is not None), None)
        ambiguous = [
            code
            for code, found in unordered.items()
            if evidence[code] is None and int(found["first"] or 0) != int(found["next"] or 0)
        ]
        if ambiguous and self.options.day_first is None:
            usual = self._decided(name).get("day_first", self.trained.get("day_first"))
            if usual is None and all(unordered[code]["mark"] == "." for code in ambiguous):
                usual = True  # Nobody puts the month first between dots.
            advice = "could have the day or the month first. Pass --day-first or --month-first."
            order = self._settle(name, order, usual, ambiguous[0], advice)
        if order is not None:
            self.dialect["day_first"] = self._decided(name)["day_first"] = order
        return order is not False

    def _dates_from_numbers(self, name: str) -> NDArray[np.datetime64]:
        values = self.numbers(name)
        present = ~np.isnan(values)
        moments = np.full(len(values), "NaT", "M8[us]")
        if present.any():
            # 2024013113 is Unix seconds too, but a column of those is never all real stamps.
            stamps = date_spellings.dates_from_digits(values[present])
            counts = date_spellings.dates_from_counts(values[present])
            are_stamps = self._decided(name).setdefault("has_stamps", stamps is not None)
            if (found := (stamps or counts) if are_stamps else (counts or stamps)) is None:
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
