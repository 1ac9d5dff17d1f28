"""A table's columns as numbers: their decimal marks, units and sentinels."""

import functools

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import number_spellings, sentinels, units
from tapeloom_plugins.tasks.table_files.cells import STATES, TRUTHS, counted, shown
from tapeloom_plugins.tasks.table_files.columns import Cells
from tapeloom_plugins.tasks.table_files.text_columns import TextColumns

_SAMPLE = 1000


@attrs.define(eq=False, repr=False)
class NumberColumns(TextColumns):
    """Columns that can be read as numbers too."""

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
            if column.dtype == np.float32:  # Its -999.9 would be -999.900024.
                for mark in filter(None, [*marks, *sentinels.USUAL]):
                    values[column == mark] = mark
        values[np.isin(values, [mark for mark in marks if mark is not None])] = np.nan
        values[np.isin(values, self._sentinels(name, values))] = np.nan
        if not self.trained and np.isin(values[~np.isnan(values)], (0, 1)).all():
            self._decided(name)["is_flag"] = True
        if len(infinite := np.flatnonzero(np.isinf(values))):
            text = self.texts(name)[infinite[0]]
            raise tl.UsageError(
                f"{self.where(infinite[0], name)}: {shown(text)} is not a finite number. "
                f"Correct it, or pass --missing={shown(text)} to read it as an empty cell."
            )
        return values

    def holds_codes(self, name: str) -> bool:
        """Say whether a column has five digits or more in each cell, some with a leading zero."""
        column = self.columns[name]
        cells = self.present(column).values() if isinstance(column, Cells) else ()
        are_digits = all(len(cell) > 4 and cell.isdecimal() for cell in cells)
        return are_digits and any(cell[0] == "0" for cell in cells)

    def holds_durations(self, name: str) -> bool:
        """Say whether a column holds lengths of time or times of day, which read as seconds."""
        column = self.columns[name]
        return isinstance(column, Cells) and units.are_durations(self.present(column).values())

    def _have_one_measure(self, present: dict[int, str]) -> bool:
        """Say whether nearly all the cells are numbers, some with units that share a scale."""
        if not any(map(units.may_have_unit, present.values())):
            return False
        quantities = list(map(units.split_unit, present.values()))
        if not (found := {each.unit for each in quantities} - {""}):
            return False
        numbers = sum(number_spellings.is_number(each.number) for each in quantities)
        common = units.common_unit(quantities)
        return numbers > 0.9 * len(present) and all(units.factor(unit, common) for unit in found)

    def _sentinels(self, name: str, values: NDArray[np.float64]) -> list[float]:
        """Return the numbers that stand for no value here, and note any others that might."""
        decided, far = self._decided(name), [] if self.trained else sentinels.far_values(values)
        if not self.trained:
            decided["sentinels"] = list(filter(sentinels.is_conventional, far))
            decided["floor"] = sentinels.floor_of(values)
        kept = {number_spellings.parse_number(text, ".") for text in self.options.not_missing}
        marks = [value for value in sentinels.marks(decided) if value not in kept]
        for value in np.unique(values[np.isin(values, [*marks, *far])]):
            rows, text = np.flatnonzero(values == value), f"{value:.15g}"
            if value in marks:
                advice = f"It was read as empty, as with --missing={text}; see --not-missing."
            else:
                advice = f"If it means no value, pass --missing={text}."
            if value not in kept:
                self.note(
                    f"{self.where(rows[0], name)}: {text} lies far from the other values "
                    f"({counted(len(rows), 'such row')}). {advice}"
                )
        return marks

    def _parse_numbers(self, name: str, column: Cells) -> NDArray[np.float64]:
        truths = TRUTHS if self._decided(name).get("is_flag") else {}
        quantities = {
            code: units.split_unit(truths.get(cell.lower(), cell))
            for code, cell in self.present(column).items()
        }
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
        if (common := self._decided(name).get("unit")) is None:
            common = units.common_unit(quantities.values())
            suffixed = sum(bool(each.unit) for each in quantities.values())
            if common and 2 * suffixed < len(quantities):  # A slip such as 12x, among numbers.
                raise self._misfit(name, min(codes.values()), "a number")
            if self.trained:  # Training had no unit, so a cell must mean what it would alone.
                for code, each in quantities.items():
                    if each.unit and units.common_unit([each]) != common:
                        raise self._misfit(name, code, "a number without a unit, as in training")
        for unit, code in codes.items():
            if (factor := units.factor(unit, common)) is None:
                raise self._misfit(name, code, f"a number in {common}" if common else "a number")
            factors[unit] = factor
        self._decided(name)["unit"] = common
        changed = [f"1 {unit} is {size:,.15g}" for unit, size in factors.items() if size != 1]
        said = [f"the numbers are in {common}"] * bool(common) + sorted(changed)
        self.note(f"{self.origin}, column {name!r}: {'; '.join(said)}.")
        return factors

    def _decimal(self, name: str, present: dict[int, str]) -> str:
        """Return the decimal mark of a column.

        The first of these that tells decides: `--decimal`, the column's own cells, the other
        columns, and the training file. A file with another separator than that one comes from
        another program, and is judged afresh. Text in a data frame or a workbook is not.
        """
        marked = {
            code: cell
            for code, cell in present.items()
            if ("." in cell or "," in cell) and number_spellings.is_number(cell)
        }
        if not marked:
            return "."
        evidence = {code: number_spellings.evident_decimal(cell) for code, cell in marked.items()}
        mark = self.options.decimal or next(filter(None, evidence.values()), None)
        ambiguous = [code for code, evident in evidence.items() if evident is None]
        if ambiguous and not self.options.decimal:
            cell, separator = marked[ambiguous[0]], self.dialect["separator"]
            alike = separator in (None, self.trained.get("separator"))
            own = self._decided(name).get("decimal") if alike else None
            usual = own or (self.trained.get("decimal") if alike else None)
            if usual is None and "," not in cell and separator != ";":
                usual = "."
            mark = mark or own or self._shared_decimal
            readings = (f"{number_spellings.parse_number(cell, each):g}" for each in ".,")
            advice = "Name the decimal mark with --decimal . or --decimal ,"
            advice = f"could be {' or '.join(readings)}. {advice}"
            mark = self._settle(name, mark, usual, ambiguous[0], advice)
        assert mark is not None
        self.dialect["decimal"] = self._decided(name)["decimal"] = mark
        return mark

    @functools.cached_property
    def _shared_decimal(self) -> str | None:
        """Return the decimal mark that the table's cells show, unless they show both or none."""
        columns = [column for column in self.columns.values() if isinstance(column, Cells)]
        cells = {cell for column in columns for cell in column.distinct[:_SAMPLE]}
        marks = set(filter(None, map(number_spellings.evident_decimal, cells)))
        return marks.pop() if len(marks) == 1 else None
