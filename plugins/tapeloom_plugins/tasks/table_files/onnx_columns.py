"""A table's columns as the inputs of a whole-task file, with the reader's marks for no value."""

import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from tapeloom_plugins.formats.onnx.whole_task import TaskFile, Value, where
from tapeloom_plugins.tasks.table_files import sentinels
from tapeloom_plugins.tasks.table_files.cells import MISSING, TRUTHS
from tapeloom_plugins.tasks.table_files.dialect import Dialect, upgraded
from tapeloom_plugins.tasks.table_files.number_spellings import parse_number
from tapeloom_plugins.tasks.table_files.reader import read_table
from tapeloom_plugins.tasks.table_files.table import Table

_COARSE = 0.001  # Of the differences that a model tells apart.


def float_for(sizes: ArrayLike, differences: ArrayLike) -> str:
    """Return float32 if it holds the `differences` that matter among numbers of these `sizes`."""
    coarse = np.abs(sizes) * np.finfo("float32").eps > _COARSE * np.asarray(differences)
    return "float64" if coarse.any() else "float32"


def number_input(
    file: TaskFile, name: str, stored: Mapping[str, object] | None, dtype: str
) -> Value:
    """Add an input of floats, and return it as float64 with NaN for each mark of the dialect."""
    given = file.input(name, dtype, "Numbers, with NaN for none.")
    dialect = upgraded(stored) if stored else Dialect(columns={})
    missing = {parse_number(text, ".") for text in dialect.get("missing", ())}
    kept = {parse_number(text, ".") for text in dialect.get("not_missing", ())}
    every = missing.union(sentinels.marks(dialect["columns"].get(name, {}))) - kept
    if marks := sorted(mark for mark in every if mark is not None):
        given = where(given[:, None].equals(marks).astype(dtype).sum(1) > 0, np.nan, given)
    given = given.unless(abs(given).equals(np.inf), f"Column {name!r} holds an infinite number.")
    return given.astype("float64")


def text_input(file: TaskFile, name: str) -> Value:
    """Add an input of strings."""
    return file.input(name, object, "Categories, with the empty string for none.")


def spellings_table(
    name: str, categories: Iterable[str | None], stored: Mapping[str, object]
) -> tuple[list[str], Table]:
    """Return likely spellings of the categories and of no value, and a table with them as rows.

    ONNX cannot tidy a string. So a file lists these, each with what the task makes of its row.
    """
    texts = [
        *filter(None, categories),
        *sorted(MISSING),
        *TRUTHS,
        *upgraded(stored).get("missing", ()),
    ]
    forms = []
    for text in texts:
        forms += [text, text.lower(), text.upper(), text.title(), text.capitalize()]
        forms += [text.removesuffix("."), unicodedata.normalize("NFD", text)]
        if (number := parse_number(text, ".")) is not None:
            forms += [str(number), str(number).removesuffix(".0")]
    edges = ("{}", "{}.", " {}", "{} ", " {} ")
    spellings = list(dict.fromkeys(edge.format(form) for form in forms for edge in edges))
    return spellings, read_table({name: spellings}, None, {**stored, "wide": False})
