"""Matching the texts of a column to the categories that training saw."""

import collections
import unicodedata
from collections.abc import Sequence

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import MISSING, TRUTHS, shown
from tapeloom_plugins.tasks.table_files.number_spellings import parse_number
from tapeloom_plugins.tasks.table_files.table import Table


def loosely(text: str | None) -> str | float | None:
    """Return a key that spellings of one category share.

    It ignores letter case, a final full stop and the way in which a number is written.
    """
    if text is None:
        return None
    for mark in ".,":
        if (number := parse_number(text, mark)) is not None and abs(number) < 2**53:
            return number
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def distinct(texts: tl.Array) -> collections.Counter[str | None]:
    """Count each category under its commonest spelling.

    Spellings of a number or a short code, such as Aa and AA, stay apart unless one is rare.
    """
    counts: collections.Counter[str | None] = collections.Counter()
    usual: dict[str | float | None, str | None] = {}
    for text, count in collections.Counter(texts.tolist()).most_common():
        first = usual.setdefault(key := loosely(text), text)
        same = (isinstance(key, str) and len(key) > 2) or 10 * count <= counts[first]
        counts[first if same else text] += count
    return counts


def indices(table: Table, name: str, categories: Sequence[str | None]) -> tl.Array:
    """Return each row's index among `categories`, as a float that is NaN for any other text.

    Another spelling counts where it fits just one category, and is noted. Among two truth values,
    True, yes and 1 are one.
    """
    found: dict[str | None, float] = {text: index for index, text in enumerate(categories)}
    alike = collections.defaultdict[str | float | None, list[int]](list)
    for index, text in enumerate(categories):
        alike[loosely(text)].append(index)
    truths = {TRUTHS.get(text.casefold()): at for at, text in enumerate(categories) if text}
    if truths.keys() == {"0", "1"} and len(found.keys() - {None}) == 2:
        alike.update({loosely(text): [truths[truth]] for text, truth in TRUTHS.items()})
    kept = MISSING.intersection(categories)
    texts, respelled = table.texts(name, keeping=kept).tolist(), []
    for text in dict.fromkeys(texts):
        if text not in found:
            matches = alike.get(loosely(text), [])
            found[text] = matches[0] if len(matches) == 1 else np.nan
            if len(matches) == 1:
                respelled.append(f"{shown(text)} as {shown(categories[matches[0]] or '')}")
    if respelled:
        more = ", and more alike" * (len(respelled) > 3)
        table.note(f"{table.origin}, column {name!r}: read {', '.join(respelled[:3])}{more}.")
    return np.array([found[text] for text in texts], np.float64)


def respelled(table: Table, name: str, categories: Sequence[str]) -> tl.Array:
    """Return a column's texts, where each that `indices` matches is spelled as its category."""
    texts, places = table.texts(name), indices(table, name, categories)
    known = ~np.isnan(places)
    texts[known] = np.array(categories, object)[places[known].astype(np.intp)]
    return texts
