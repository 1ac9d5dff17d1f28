"""Rows of cells as aligned text, or as an HTML table."""

import html
import sys
from collections.abc import Sequence


def as_text(rows: Sequence[Sequence[str]], *, widest: int = sys.maxsize) -> str:
    """Return aligned columns. A cell longer than `widest` overflows, and pads no other row."""
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_figures(rows: Sequence[Sequence[str]]) -> str:
    """Return a column of labels, and then columns of numbers that are aligned on the right."""
    _, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return as_text([[label, *map(str.rjust, figures, widths)] for label, *figures in rows])


def as_shape(axes: Sequence[object] | None) -> str:
    """Return a shape as text, with `?` for what is not known."""
    return "?" if axes is None else f"({', '.join('?' if x is None else str(x) for x in axes)})"


def as_html(rows: Sequence[Sequence[str]]) -> str:
    """Return a table in which every cell stays text. The first row is the heading."""
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = (
        "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
        for tag, row in zip(tags, rows, strict=True)
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
