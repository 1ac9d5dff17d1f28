"""Writing CSV that a spreadsheet will not run."""

import csv
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

import numpy as np

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")


def write_csv(
    header: Sequence[str], rows: Iterable[Iterable[object]], file: TextIO | None = None
) -> None:
    """Write rows to `file`, or to standard output.

    Text that a spreadsheet would take for a formula gets an apostrophe in front.
    """
    file = file or sys.stdout
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows(map(_inert, row) for row in itertools.chain([header], rows))
    file.flush()


def _inert(value: object) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return f"{value:.12g}"
    text = str(value)
    if isinstance(value, int | np.number) or _NUMBER.fullmatch(text):
        return text
    # A spreadsheet that splits at semicolons or tabs would start a new cell after one.
    text = re.sub(r"([;\t\r\n][\s\"]*)([=+\-@])", r"\1'\2", text)
    return "'" + text if _FORMULA.match(text) else text
