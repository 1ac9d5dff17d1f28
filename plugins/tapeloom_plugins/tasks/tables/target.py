"""The column to predict: which task it calls for, and its labels or scale."""

import collections
from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.table_files import Table
from tapeloom_plugins.tasks.table_files.categories import distinct, indices, loosely
from tapeloom_plugins.tasks.table_files.cells import counted, shown
from tapeloom_plugins.tasks.table_files.text_columns import Label

Task = Literal["classification", "regression"]

_MOST_NUMBERED_CLASSES = 10
_MOST_CLASSES = 2000


@attrs.frozen
class Target(Picklable):
    """What the network's outputs stand for: a logit for each class, or (y - mean) / scale.

    Attributes:
        classes: Each class as a cell spells it; none for regression.
        labels: Each class as a Python value.
    """

    name: str
    classes: Sequence[str] = ()
    labels: Sequence[Label] = ()
    mean: float = 0.0
    scale: float = 1.0

    @property
    def task(self) -> Task:
        """Which task this is."""
        return "classification" if self.classes else "regression"

    def read(self, table: Table, name: str) -> tuple[tl.Array, tl.Array]:
        """Return which rows have a target, and their class ids or their numbers as they stand."""
        if self.classes:
            values, texts = indices(table, name, self.classes), table.texts(name)
            for row in np.flatnonzero(np.isnan(values)).tolist():
                if texts[row] is not None:
                    raise tl.UsageError(
                        f"{table.where(row, name)}: {shown(texts[row])} is not one of the model's "
                        f"classes, {list(self.classes)!r:.200}. Correct it, pass it to --missing "
                        f"to leave such rows out, or train on it in a new run folder."
                    )
        else:
            values = table.numbers(name)
        present = ~np.isnan(values)
        if not present.any():
            raise tl.UsageError(f"{table.origin}, column {name!r} is the target, but is empty.")
        if not present.all():
            table.note(
                f"{table.where(int(present.argmin()), name)} has no target, so the row is left out "
                f"({counted(int((~present).sum()), 'such row')})."
                + (table.advice_on_missing(name) if self.classes else "")
            )
        return np.flatnonzero(present), values[present].astype("i8" if self.classes else "f8")


def infer_task(table: Table, name: str) -> tuple[Task, str]:
    """Return the task that a column calls for, and the reason."""
    kind = table.kind(name)
    if kind == "text":
        return "classification", "it holds labels"
    if kind != "number":
        raise tl.UsageError(
            f"{table.origin}, column {name!r} {'is empty' if kind == 'empty' else 'holds dates'}, "
            f"but a target needs numbers or labels. Name another with --target."
        )
    values = table.numbers(name)
    values = values[~np.isnan(values)]
    count = len(np.unique(values))
    if not (values % 1).any() and count <= min(_MOST_NUMBERED_CLASSES, len(values) / 2):
        return "classification", f"it holds only {counted(count, 'whole number')}"
    return "regression", f"it holds {counted(count, 'different number')}"


def find_classes(table: Table, name: str) -> Target:
    """Return a target with the column's labels in order. Among numbers, 1 and 1.0 are one."""
    originals = table.originals(name)
    classes = sorted(
        filter(None, distinct(table.texts(name, keeping=table.labels_like_marks(name))))
    )
    if table.kind(name) == "number":
        numbers, texts = table.numbers(name), table.texts(name)
        values, firsts = np.unique(numbers, return_index=True)
        classes = texts[firsts[~np.isnan(values)]].tolist()
    if len(classes) < 2:
        raise tl.UsageError(
            f"{table.origin}, column {name!r} has only {classes}, but classification needs two "
            f"classes or more. Add rows of another class, or name another --target."
        )
    if len(classes) > min(_MOST_CLASSES, max(len(table) / 2, _MOST_NUMBERED_CLASSES)):
        raise tl.UsageError(
            f"{table.origin}, column {name!r} has {len(classes):,} labels in {len(table):,} rows, "
            f"such as {shown(classes[0])}. Classification needs labels that repeat, at most "
            f"{_MOST_CLASSES:,}. Name another --target, or for numbers pass --task regression."
        )
    spellings = collections.defaultdict(list)
    for text in classes:
        spellings[loosely(text)].append(shown(text))
    if alike := next((group for group in spellings.values() if len(group) > 1), None):
        table.note(f"Column {name!r}: {' and '.join(alike)} look alike, but are separate classes.")
    labels = [originals[text] for text in classes]
    return Target(name, classes, labels if len(set(map(type, labels))) == 1 else classes)
