"""The text of single cells: tidying it, comparing it and quoting it in messages."""

import re
import unicodedata
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

MISSING = frozenset(
    {"", "?", "NA", "na", "N/A", "n/a", "n.a.", "NaN", "nan", "NAN", "NaT", "<NA>", "NULL", "null"}
    | {"\\N", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"}
)
# Among numbers or dates these mean "no value" too. Among words they may be real categories.
PLACEHOLDERS = frozenset({"-", "--", "–", "—", ".", "None", "none"})
# What a sensor or a statistics office writes in place of a number, in lower case.
STATES = frozenset(
    {"unavailable", "unknown", "undefined", "offline", "disconnected", "timeout", "error", "err"}
    | {"invalid", "missing", "no data", "nodata", "not available", "n/e", "..", "...", ":", "---"}
)
TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0", "1": "1", "0": "0"}

_INVISIBLE = re.compile("[\0\u200b\u200e\u200f\u2060\ufeff]")


class Row(NamedTuple):
    """A row of tidy cells and the line, from 1, on which it starts."""

    line: int
    cells: Sequence[str]


def tidy(cell: str) -> str:
    """Remove surrounding space and single quotes, and give accents one spelling."""
    if not cell.isascii() or "\0" in cell:
        cell = unicodedata.normalize("NFC", _INVISIBLE.sub("", cell))
    cell = cell.strip()
    if cell.startswith("'") and cell.endswith("'") and cell.count("'") == 2:
        return cell[1:-1].strip()
    return cell


def spelled(value: object) -> str:
    """Return the text for a value that came with a type, as in an xlsx file or a data frame.

    1.234 is written 1.2340, so that its point cannot be taken for a thousands separator.
    """
    text = tidy(str(value))
    return (
        text + "0" if isinstance(value, float) and text[-4:-3] == "." and "e" not in text else text
    )


def fold(name: str) -> str:
    """Return the key by which column names match: without case, spaces or underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def digest(text: str) -> int:
    """Return a number by which a model can recognise a line of its file without quoting it."""
    return zlib.crc32(fold(text).encode(errors="replace"))


def shown(text: str) -> str:
    """Quote a user's text, shortened and with control characters escaped."""
    return repr(text if len(text) <= 50 else text[:47] + "...")


def listed(names: Sequence[str], spell: Callable[[str], str] = shown) -> str:
    """Return the first 30 names, and how many more there are."""
    return ", ".join(map(spell, names[:30])) + f" and {len(names) - 30:,} more" * (len(names) > 30)


def counted(count: int, noun: str) -> str:
    """Return, for example, "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
