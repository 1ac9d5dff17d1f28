"""A table's columns as text, and the habits that it hands on to later tables."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import MISSING, PLACEHOLDERS, STATES, shown
from tapeloom_plugins.tasks.table_files.columns import Cells, NamedColumns

# A model's habits say by which rules its table was read. Those of release 0.1.0 were the first:
# they knew no units, states, sentinels, stamps with hours, intervals or offsets as zones.
RULES = 2


@attrs.define(eq=False, repr=False)
class TextColumns(NamedColumns):
    """Columns that can be read as text, and that know which cells have no value.

    Attributes:
        assumed: The habits of the training file, such as its `decimal` mark, which apply where
            neither the options nor the cells settle them, and this file's `separator`.
    """

    assumed: Mapping[str, Any]
    _learned: dict[str, Any] = attrs.field(init=False, factory=dict)
    _habits_by_column: dict[str, dict[str | None, Any]] = attrs.field(init=False, factory=dict)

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

    def learn(self, key: str, name: str, value: Any) -> None:
        """Keep something about a column among the `habits`."""
        self._learned.setdefault(key, {})[name] = value

    def habit(self, key: str, name: str, default: Any) -> Any:
        """Return what training learned about a column, whose name may be spelled otherwise here."""
        if key not in self._habits_by_column:
            learned = self.assumed.get(key, {})
            self._habits_by_column[key] = {self.get(old): each for old, each in learned.items()}
        return self._habits_by_column[key].get(name, default)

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

    def present(self, column: Cells) -> dict[int, str]:
        """Return the spellings that are values in a column of numbers or dates, by their codes."""
        if self.first_rules:
            return self._labels(column)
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
