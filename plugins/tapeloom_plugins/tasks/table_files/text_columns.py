"""A table's columns as text, and the dialect that it hands on to later tables."""

import re
from collections.abc import Collection
from typing import TypeVar, cast

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import MISSING, PLACEHOLDERS, STATES, TRUTHS, shown
from tapeloom_plugins.tasks.table_files.columns import Cells, NamedColumns
from tapeloom_plugins.tasks.table_files.dialect import ColumnDialect, Dialect

Label = bool | int | float | str
_Choice = TypeVar("_Choice")


@attrs.define(eq=False, repr=False)
class TextColumns(NamedColumns):
    """Columns that can be read as text, and that know which cells have no value.

    Attributes:
        dialect: How this table is written. Reading a column adds to it.
        trained: The dialect of the training table if this is a later one, and otherwise empty.
    """

    dialect: Dialect
    trained: Dialect
    _trained_columns: dict[str | None, ColumnDialect] = attrs.field(init=False, factory=dict)

    def _decided(self, name: str) -> ColumnDialect:
        """Return a column's dialect: training's, whatever the name's spelling, or one to fill."""
        if self.trained and not self._trained_columns:
            known = self.trained["columns"].items()
            self._trained_columns = {self.get(old): each for old, each in known}
        own = self.dialect["columns"]
        return own.setdefault(name, self._trained_columns.get(name, ColumnDialect()).copy())

    def texts(self, name: str, *, keeping: Collection[str] = ()) -> NDArray[np.object_]:
        """Return a column as it is spelled, with None where a value is missing.

        `keeping` are texts that usually mean no value, but that are values in this column.
        """
        column = self.columns[name]
        if not isinstance(column, Cells):
            texts = np.array([str(value).removesuffix(".0") for value in column], object)
            texts[np.isnan(column) | np.isin(texts, self.options.missing)] = None
            return texts
        absent = MISSING.difference(keeping, self.options.not_missing).union(self.options.missing)
        distinct = [None if cell in absent else cell for cell in column.distinct]
        return np.array(distinct, object)[column.codes]

    def labels_like_marks(self, name: str) -> list[str]:
        """Return the texts that usually mean no value, but are labels in this column.

        A pandas Categorical lists its labels. Elsewhere NA is one among codes such as EU and APAC.
        """
        if not isinstance(column := self.columns[name], Cells):
            return []
        if hasattr(column.source, "categories"):
            return sorted(MISSING.intersection(column.distinct) - {""})
        others = set(column.distinct) - MISSING
        if (
            "NA" not in set(column.distinct).difference(self.options.missing)
            or not all(re.fullmatch("[A-Z]{2,5}", text) for text in others)
            or TRUTHS.keys() >= set(map(str.lower, others))
        ):
            return []
        self.note(f"Column {name!r}: NA was read as a label. If it is none, pass --missing NA.")
        return ["NA"]

    def advice_on_missing(self, name: str) -> str:
        """Return a sentence, after a space, on a text such as NA that may be a label; or ""."""
        column = self.columns[name]
        marks = MISSING.difference([""], self.options.missing, self.options.not_missing)
        found = sorted(marks.intersection(column.distinct)) if isinstance(column, Cells) else []
        return f" If {found[0]} is a label, pass --not-missing {found[0]!r}." if found else ""

    def originals(self, name: str) -> dict[str, Label]:
        """Return each of a column's texts with the value that it stands for.

        That is a data frame's own value, or in a file an int if it is spelled as one.
        """
        column, found = self.columns[name], {}
        source = column.source if isinstance(column, Cells) else column
        texts = self.texts(name, keeping=MISSING)
        for text, row in {text: row for row, text in enumerate(texts)}.items():
            if text is None:
                continue
            if source is None:
                value = int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
            else:
                value = source[row].item() if isinstance(source[row], np.generic) else source[row]
            found[text] = value if type(value) in (bool, int, float, str) else text
        return found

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

    def _settle(
        self, name: str, evident: _Choice | None, usual: _Choice | None, code: int, advice: str
    ) -> _Choice:
        """Choose between two readings of an ambiguous cell, given what other cells make evident.

        In a later table those may not overrule the usual reading, which the cell would get alone.
        """
        if evident is None and usual is None:
            raise tl.UsageError(f"{self._cell(name, code)} {advice}")
        if self.trained and evident is not None and usual not in (None, evident):
            raise tl.UsageError(
                f"{self._cell(name, code)} {advice} Other rows are not written as in training."
            )
        return cast(_Choice, usual if evident is None else evident)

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
