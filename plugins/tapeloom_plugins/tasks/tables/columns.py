"""The columns that a model reads: choosing them in training, and finding them in later tables."""

import re
from collections.abc import Collection, Sequence
from typing import Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.table_files import Table
from tapeloom_plugins.tasks.table_files.categories import distinct, indices
from tapeloom_plugins.tasks.table_files.cells import counted, listed, shown

_MOST_CATEGORIES = 1000
_FEW_CATEGORIES = 20  # Among more than this, one that occurs once is not worth an input.
_DATE_PARTS = 4
_ID = re.compile(
    r".*[a-z]I[dD]|(?i:(.*[\W_])?idx?|index|key|#|level_0|unnamed: 0(\.\d)?"
    r"|(row|record|serial|s[lr]?\.?)?[ _]?(n[or]\.?|num|number)|row|record)"
)


@attrs.frozen
class Column(Picklable):
    """A column that the model reads. Among its `categories`, None is the empty cell."""

    name: str
    kind: Literal["number", "date", "text"]
    categories: Sequence[str | None] = ()

    @property
    def sizes(self) -> list[int]:
        """One size for each value made from this column: its count of categories, or 0."""
        return [0] * _DATE_PARTS if self.kind == "date" else [len(self.categories)]

    def read(self, table: Table, name: str) -> list[tl.Array]:
        """Return the values of the table's column `name`, each of shape (rows,)."""
        if self.kind == "number":
            return [table.numbers(name)]
        if self.kind == "date":
            return _date_parts(table.dates(name))
        codes = indices(table, name, self.categories)
        if len(unseen := np.flatnonzero(np.isnan(codes))):
            table.note(
                f"{table.where(unseen[0], name)}: {shown(table.texts(name)[unseen[0]] or '')} is "
                f"not a category that the model learns, so it counts as an average one "
                f"({counted(len(unseen), 'such row')})."
            )
        return [codes]


def choose_columns(table: Table, skipped: Collection[str], rows: tl.Array) -> list[Column]:
    """Return the columns to train on, judged by these rows, and note why others are left out."""
    columns = []
    for name in table.names:
        if name not in skipped:
            chosen = _choose(table, name, rows)
            if isinstance(chosen, str):
                table.note(f"Column {name!r} is not used: {chosen}.")
            else:
                columns.append(chosen)
    if not columns:
        raise tl.UsageError(
            f"{table.origin} has no column to learn from beside the target. "
            + (" ".join(table.notes[-5:]) or "If it was split wrongly, pass --separator.")
        )
    return columns


def _choose(table: Table, name: str, rows: tl.Array) -> Column | str:
    kind = table.kind(name)
    if kind == "empty":
        return "it is empty"
    if kind == "number" and table.holds_codes(name):
        kind = "text"
    if kind == "text":
        texts = table.texts(name, keeping=["NA"])
        # Unless some cells are empty, NA can be the category of no value whatever it means.
        kept = table.labels_like_marks(name) if None in texts else []
        if len(counts := distinct(table.texts(name, keeping=kept)[rows])) < 2:
            return "it never changes"
        if len(counts) > _FEW_CATEGORIES and table.holds_durations(name):
            return Column(name, "number")
        least = 1 if len(counts) <= _FEW_CATEGORIES else 2
        common = [text for text, count in counts.most_common(_MOST_CATEGORIES) if count >= least]
        if len(common) < 2 or 10 * sum(counts[text] for text in common) < len(rows):
            return "too few of its texts repeat"
        return Column(name, kind, common)
    values = Column(name, kind).read(table, name)[0]
    if len(np.unique(values[rows])) < 2:
        return "it never changes"
    if table.has_header and name == "0" and table.names[1:2] != ["1"] and _are_ids(values):
        return "it has no name and numbers the rows"  # As pandas and R write their index.
    if kind == "number" and _ID.fullmatch(name) and len(values) > 9 and _are_ids(values):
        return "it is an id, which differs in every row"
    return Column(name, kind)


def _are_ids(values: tl.Array) -> bool:
    return not (values % 1).any() and len(np.unique(values)) == len(values)


def _date_parts(moments: tl.Array) -> list[tl.Array]:
    """Return the days since 1970, and those since the start of the year, week and day."""
    day = np.timedelta64(1, "D")
    days = (moments - np.datetime64(0, "D")) / day
    return [days, (moments - moments.astype("M8[Y]")) / day, np.floor(days + 3) % 7, days % 1]


def locate(table: Table, wanted: Sequence[str], known: Sequence[str], target: str) -> list[str]:
    """Find the model's columns in a later table, and return their names there.

    `known` are the names of all the columns of the training table.

    Where either table has no header, columns go by position, with or without the target's.
    """
    found = {name: table.get(name) for name in wanted}
    nameless = list(known) == [str(position) for position in range(len(known))]
    count, by_position = len(table.names), not table.has_header
    if nameless and table.has_header and not any(found.values()):
        table.note(f"The model's columns have no names, so those of {table.origin} go by position.")
        by_position = True
    if by_position:
        if count > len(known):
            raise tl.UsageError(
                f"{table.origin} has {count} columns, which go by position, but the training "
                f"table had {len(known)}. Remove the others, or give both tables a header."
            )
        if count == len(known) - 1:
            if known[-1] != target:
                table.note(f"{table.origin} has one column fewer, taken to be {target!r}.")
            known = [name for name in known if name != target]
        elif count < len(known):  # There is no telling which are absent, so none can be trusted.
            raise tl.UsageError(
                f"{table.origin} has {counted(count, 'column')}, which go by position, so it lacks "
                f"{_listed([name for name in known if name != target][count:])}. It needs all "
                f"{len(known)} of the training table, or {len(known) - 1} without the target."
            )
        positions = dict(zip(known, table.names, strict=True))
        found = {name: positions.get(name) for name in wanted}
    else:  # A loose match must not take a column that is another's exactly, as "x" is beside "X".
        exact = set(known)
        found = {name: at if at == name or at not in exact else None for name, at in found.items()}
    if absent := [name for name in wanted if found[name] is None]:
        raise tl.UsageError(
            f"{table.origin} lacks {_listed(absent)}, which the model needs. "
            f"It has {_listed(table.names)}. If those are not its names, see --no-header and "
            f"--skip-rows."
        )
    return [str(found[name]) for name in wanted]


def _listed(names: Sequence[str]) -> str:
    return f"the column{'s' * (len(names) > 1)} {listed(names)}"
