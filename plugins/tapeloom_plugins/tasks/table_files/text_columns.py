"""A table's columns as text, and the habits that it hands on to later tables."""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, cast

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import MISSING, PLACEHOLDERS, STATES, TRUTHS, shown
from tapeloom_plugins.tasks.table_files.columns import Cells, NamedColumns

# A model's habits say by which rules its table was read. Those of release 0.1.0 were the first:
# they knew no units, states, sentinels, stamps with hours, intervals or offsets as zones.
RULES = 2
_Choice = TypeVar("_Choice")


@attrs.define(eq=False, repr=False)
class TextColumns(NamedColumns):
    """Columns that can be read as text, and that know which cells have no value.

    Attributes:
        assumed: The habits of the training file, if this is a later one.
        found: What was decided in finding this table in its file, such as its `separator`.
    """

    assumed: Mapping[str, Any]
    found: Mapping[str, Any]
    _learned: dict[str, Any] = attrs.field(init=False, factory=dict)
    _habits_by_column: dict[str, dict[str | None, Any]] = attrs.field(init=False, factory=dict)

    @property
    def first_rules(self) -> bool:
        """Whether the table is for a model of release 0.1.0, and so is read as it was then."""
        return bool(self.assumed["rules"] < RULES)

    @property
    def is_later(self) -> bool:
        """Whether training has decided how to read the table, so that its own rows may not."""
        return "names" in self.assumed

    def habits(self) -> dict[str, Any]:
        """Return plain data with which `read_table(like=)` reads later files the same way."""
        options = self.options
        decided = {
            "names": self.names,
            "wide": options.wide,
            "encoding": options.encoding,
            "decimal": options.decimal,
            "day_first": options.day_first,
            **self.found,
            **self._learned,
        }
        marks = {"missing": list(options.missing), "not_missing": list(options.not_missing)}
        return {**(self.assumed if self.is_later else decided | dict(self.assumed)), **marks}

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
        are_codes = all(re.fullmatch("[A-Z]{2,5}", text) for text in others)
        are_codes &= "NA" in column.distinct and not {"NA"} & {*self.options.missing}
        if not are_codes or not others or {text.lower() for text in others} <= TRUTHS.keys():
            return []
        self.note(f"Column {name!r}: NA was read as a label. If it is none, pass --missing NA.")
        return ["NA"]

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

    def _settle(
        self, name: str, evident: _Choice | None, usual: _Choice | None, code: int, advice: str
    ) -> _Choice:
        """Choose between two readings of an ambiguous cell, given what other cells make evident.

        In a later table those may not overrule the usual reading, which the cell would get alone.
        """
        if evident is None and usual is None:
            raise tl.UsageError(f"{self._cell(name, code)} {advice}")
        if self.is_later and evident is not None and usual not in (None, evident):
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
