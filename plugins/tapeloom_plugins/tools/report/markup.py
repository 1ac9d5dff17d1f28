"""The HTML elements of a report. MarkupSafe escapes all content that is not already `Markup`."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup, escape


def tag(name: str, /, *content: object, **attributes: object) -> Markup:
    """Return an element. An attribute named `class_` is written `class`."""
    pairs = Markup().join(
        Markup(' {}="{}"').format(key.rstrip("_"), escape(value))
        for key, value in attributes.items()
    )
    if name in ("img", "meta"):  # These have no content and no closing tag.
        return Markup("<{}{}>").format(name, pairs)
    return Markup("<{0}{1}>{2}</{0}>").format(name, pairs, Markup().join(map(escape, content)))


def table(heading: Sequence[object], rows: Iterable[Sequence[object]], kind: str) -> Markup:
    """Return a table of the CSS class `kind`."""
    head = tag("tr", *(tag("th", cell) for cell in heading))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", head, *body, class_=kind)


def section(title: str, *content: object, narrow: bool = False) -> Markup:
    """Return one card of the page. Two narrow ones in a row stand side by side."""
    return tag("section", tag("h2", title), *content, class_="narrow" if narrow else "wide")
