"""HTML in which every plain string stays text."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """A string that is already HTML."""


def join(*parts: object) -> Markup:
    """Return the parts in a row, escaping all but `Markup`."""
    return Markup("".join(p if isinstance(p, Markup) else html.escape(str(p)) for p in parts))


def tag(name: str, /, *content: object, **attributes: object) -> Markup:
    """Return an element. An attribute named `class_` is written `class`."""
    pairs = "".join(f' {k.rstrip("_")}="{html.escape(str(v))}"' for k, v in attributes.items())
    closing = "" if name in ("img", "meta") else f"{join(*content)}</{name}>"
    return Markup(f"<{name}{pairs}>{closing}")


def table(heading: Sequence[object], rows: Iterable[Sequence[object]], kind: str) -> Markup:
    """Return a table of the CSS class `kind`."""
    head = tag("tr", *(tag("th", cell) for cell in heading))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", head, *body, class_=kind)


def section(title: str, *content: object, narrow: bool = False) -> Markup:
    """Return one card of the page. Two narrow ones in a row stand side by side."""
    return tag("section", tag("h2", title), *content, class_="narrow" if narrow else "wide")
