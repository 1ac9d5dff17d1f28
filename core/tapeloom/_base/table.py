"""Small tables, as text and as HTML."""

import html
from collections.abc import Sequence


def as_text(rows: Sequence[Sequence[str]]) -> str:
    """Return aligned columns. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(rows: Sequence[Sequence[str]]) -> str:
    """Return a table in which every cell stays text. The first row is the heading."""
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = (
        "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
        for tag, row in zip(tags, rows, strict=True)
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
