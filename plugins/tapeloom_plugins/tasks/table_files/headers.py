"""Naming columns from several header rows."""

import collections
import itertools
from collections.abc import Sequence

from tapeloom_plugins.tasks.table_files.cells import Row


def full_names(above: list[Row], header: Sequence[str], below: list[Row]) -> list[str]:
    """Return the header's names, completed from the rows next to it.

    A name that repeats is joined with the cell above or below, if that tells the columns apart.
    A row that has only its first cell names the first column, as pandas writes its index.
    """
    names = list(header)
    if below and len(names) > 1 and not any(below[-1].cells[1:]) and below[-1].cells[0].isalpha():
        names[0] = below[-1].cells[0]
    counts = collections.Counter(filter(None, names))
    if counts.total() == len(counts):
        return names
    for row in [*below, *above]:
        cells = [*row.cells, *[""] * len(names)][: len(names)]
        if upper := row in above:  # A merged cell is saved in the first of its columns.
            cells = list(itertools.accumulate(cells, lambda left, cell: cell or left))
        joined = [
            (f"{cell} {name}" if upper else f"{name} {cell}").strip() if counts[name] > 1 else name
            for name, cell in zip(names, cells, strict=True)
        ]
        if len(set(joined) - {""}) == counts.total():
            return joined
    return names
