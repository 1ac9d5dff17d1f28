"""Headers that take several rows, or that recur further down."""

import collections
from collections.abc import Sequence

from tapeloom_plugins.tasks.table_files.cells import Row
from tapeloom_plugins.tasks.table_files.profile import (
    Profile,
    extends_header,
    is_comment,
    is_header,
    is_remark,
)


def full_names(above: list[Row], header: Sequence[str], below: list[Row]) -> list[str]:
    """Return the header's names, completed from the rows next to it.

    A name that repeats is joined with the cell above or below, if that tells the columns apart.
    A last row such as `Date,,,` names the first column, as pandas writes an index.
    """
    names = list(header)
    if below and _names_the_index(below, first_has_name=bool(names[0]) and not above):
        names[0] = below[-1].cells[0]
    counts = collections.Counter(filter(None, names))
    if counts.total() == len(counts):
        return names
    for row in [*below, *above]:
        cells = [*row.cells, *[""] * len(names)][: len(names)]
        if upper := row in above:  # A merged cell is saved in the first of its columns.
            for at in range(1, len(cells)):
                cells[at] = cells[at] or cells[at - 1]
        joined = [
            (f"{cell} {name}" if upper else f"{name} {cell}").strip() if counts[name] > 1 else name
            for name, cell in zip(names, cells, strict=True)
        ]
        if len(set(joined) - {""}) == counts.total():
            return joined
    return names


def _names_the_index(below: list[Row], *, first_has_name: bool) -> bool:
    first, *others = below[-1].cells
    if len(below) == 1 and first_has_name:  # Then it may be a unit, as UTC is below Time.
        return False
    # A column that was added in a spreadsheet may be filled down through the header rows.
    filled_down = below[-2].cells[-1:] if len(below) > 1 else ()
    return first[:1].isalpha() and "" in others and set(others) <= {"", *filled_down}


def without_repeats(
    body: list[Row], top: list[Row], below: list[Row], profile: Profile
) -> tuple[list[Row], list[Row]]:
    """Return the data rows of tables that follow one another, and the rows that head them.

    `top` are the rows down to the first header, and `below` its further rows. The cells under a
    later header are put in the order of the first.
    """
    *titles, (_, header) = top
    names, openings = set(header) - {""}, {cell for row in titles for cell in row.cells if cell}
    data: list[Row] = []
    repeats: list[Row] = []
    own, order, further = header, None, 0

    def is_title(row: Row) -> bool:
        if not openings.isdisjoint(row.cells) and not profile.values_and_words(row).values:
            return bool(profile.typed)
        if row.cells[0] in openings and not profile.is_data(row):
            return True
        return is_remark(row, profile) or is_comment(row, profile)

    for row in body:
        if row.cells == header or (
            2 * len(names.intersection(row.cells)) > max(len(names), 2) and is_header(row, profile)
        ):
            while data and is_title(data[-1]):
                repeats.append(data.pop())
            repeats.append(row)
            own, further = row.cells, len(below)
            places = {name: at for at, name in reversed(list(enumerate(own)))}
            order = None if own == header else [places.get(name) for name in header]
        elif further and extends_header(row, profile):
            repeats.append(row)
            further -= 1
        elif order and len(row.cells) == len(own) and not is_comment(row, profile):
            data.append(Row(row.line, tuple("" if at is None else row.cells[at] for at in order)))
        else:
            data.append(row)
            further = 0
    return data, sorted(repeats)
