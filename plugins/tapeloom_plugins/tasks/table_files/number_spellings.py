"""Numbers as people write them."""

import re
import unicodedata

_PLAIN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.I | re.ASCII)
_CURRENCY = re.compile(r"^([+-]?)[$€£¥₹] ?| ?[$€£¥₹]$")


def _grammar(decimal: str, groups: str) -> re.Pattern[str]:
    point = re.escape(decimal)
    whole = rf"\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}(?![,\d])"
    return re.compile(rf"[+-]?(({whole})({point}\d*)?|{point}\d+)([eE][+-]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ", '’"), ",": _grammar(",", ". '’")}
_TO_PLAIN = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


def parse_number(cell: str, decimal: str) -> float | None:
    """Return a cell's value under the given decimal mark, or None if it is not a number."""
    if (decimal == "." or "." not in cell) and _PLAIN.fullmatch(cell):
        return float(cell)
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("–", "-")
    divisor = 1
    if cell.startswith("(") and cell.endswith(")"):  # As accountants write a negative amount.
        cell = "-" + cell[1:-1]
    elif cell.endswith("-"):
        cell = "-" + cell[:-1]
    if cell.endswith("%"):
        cell, divisor = cell[:-1].rstrip(), 100
    cell = _CURRENCY.sub(r"\1", cell)
    if not _GRAMMARS[decimal].fullmatch(cell) or (decimal == "," and cell.count(",") > 1):
        return None
    return float(cell.translate(_TO_PLAIN[decimal])) / divisor


def is_number(cell: str) -> bool:
    """Say whether a cell is a number under either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def evident_decimal(cell: str) -> str | None:
    """Return the decimal mark if only one makes a number of the cell: 1,5 but not 1,500."""
    if "." not in cell and "," not in cell:
        return None
    marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
    return marks[0] if len(marks) == 1 else None
