"""A table run: from a table to a trainer that is ready to start or to resume."""

import functools
import os
from collections.abc import Sequence
from typing import Unpack

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, checked
from tapeloom_plugins.tasks.shared.notes import tell
from tapeloom_plugins.tasks.shared.options import FitOptions, Placement
from tapeloom_plugins.tasks.shared.run_folder import saved_model
from tapeloom_plugins.tasks.table_files import ReadingOptions, Table, read_table
from tapeloom_plugins.tasks.tables import fitting, training
from tapeloom_plugins.tasks.tables.columns import Column, choose_columns
from tapeloom_plugins.tasks.tables.features import Features, mean_and_scale
from tapeloom_plugins.tasks.tables.recipe import TableRecipe, ensemble_trainer
from tapeloom_plugins.tasks.tables.refit import Refit
from tapeloom_plugins.tasks.tables.schema import VERSION, Schema, read_values
from tapeloom_plugins.tasks.tables.scores import cards, score
from tapeloom_plugins.tasks.tables.target import Target, Task, find_classes, infer_task


class TableRun:
    """A schema, a trainer and its data. `options` are those of `tl.Model`.

    Attributes:
        reason: Why the task is what it is.
        notes: What the user should know about how the tables were read.
    """

    def __init__(
        self,
        data: object,
        target: str | int,
        *,
        task: Task | None,
        ignore: Sequence[str | int],
        validation: object,
        reading: ReadingOptions | None,
        recipe: TableRecipe,
        folder: str | os.PathLike[str] | None,
        strategy: Strategy | str | None,
        **options: Unpack[Placement],
    ) -> None:
        # A run keeps its first schema, so that new rows cannot change what an input means.
        self.folder, stored = folder, (saved := saved_model(folder)) and Schema.of(saved)
        reading = checked("reading", reading, ReadingOptions | None)
        table = read_table(data, reading, stored.dialect if stored else None, named=[str(target)])
        name, ignored = table.find(target), [table.find(key) for key in ignore]
        if task is not None:
            self.reason = "as asked"
        elif stored:
            task, self.reason = stored.target.task, "as in the saved run"
        else:
            task, self.reason = infer_task(table, name)
        if stored:
            _check_unchanged(stored, table, name, task, ignored, folder)
            goal = stored.target
        else:
            goal = find_classes(table, name) if task == "classification" else Target(name)
        rows, actual = goal.read(table, name)
        seed = checked("seed", options["seed"], tl.NonNegative[int])
        if stored:
            columns, values = stored.columns, stored.values(table)
        else:
            columns = choose_columns(table, {name, *ignored}, rows)
            values = read_values(table, columns, [column.name for column in columns])
        # With one column of categories, a held-out category could only be guessed.
        by_row = (stored and stored.version < 3) or [each.kind for each in columns] == ["text"]
        firsts = np.arange(len(rows)) if by_row else training.first_copies(values[rows], actual)
        one_in = recipe.hold_out if validation is None else 0
        held = training.held_out_with_copies(actual, firsts, one_in, seed)
        self.schema = stored or _fit_schema(
            table, columns, goal, values[rows[~held]], actual[~held], recipe.bins
        )
        self.schema.dialect.setdefault("ignored", sorted(set(ignored)))
        self.notes, self._actual, held_values = table.notes, actual[held], values[rows[held]]
        if validation is not None:
            other = self.schema.open(validation, reading)
            present, self._actual = self.schema.targets(other)
            held_values = self.schema.values(other)[present]
            self.notes = [*table.notes, *other.notes]
            recipe = attrs.evolve(recipe, refit=0.0)  # The user has set these rows aside.
        if self.schema.version == 1:
            recipe = attrs.evolve(recipe, members=1)
        self._new_trainer = functools.partial(
            ensemble_trainer, recipe, self.schema.features, len(goal.classes), strategy, **options
        )
        self.trainer = self._new_trainer()
        self.data = training.Batches(
            self.schema.features,
            recipe,
            self._examples(values[rows[~held]], actual[~held]),
            self._examples(held_values, self._actual) if len(self._actual) else None,
            tuple(self.trainer.losses),
        )
        self.trainer.model.metadata["table"] = self.schema.describe()
        if not self.trainer.strategy.rank:
            tell(self.notes)

    def fit(self, **options: Unpack[FitOptions]) -> Refit:
        """Train. `options` are those of `Trainer.fit`."""
        model = self.trainer.model

        def report(outputs: tl.Array) -> None:
            model.metadata["report"] = cards(self.schema.target, outputs, self._actual)

        options["checkpoints"] = self.folder
        return fitting.fit(self.trainer, self.data, self._new_trainer, on_best=report, **options)

    def scores(self, outcome: Refit) -> dict[str, float] | None:
        """Return the validation scores, if any rows were held out."""
        if self.data.validation is None:
            return None
        return score(
            self.schema.target, outcome.validation.best_outputs(self.trainer), self._actual
        )

    def _examples(self, values: tl.Array, actual: tl.Array) -> training.Examples:
        goal = self.schema.target
        targets = actual if goal.classes else ((actual - goal.mean) / goal.scale).astype(np.float32)
        return training.Examples(values, targets)


def _fit_schema(
    table: Table,
    columns: Sequence[Column],
    goal: Target,
    values: tl.Array,
    actual: tl.Array,
    bins: int,
) -> Schema:
    """Return a schema with scalers that are fitted on the training rows alone."""
    sizes = [size for column in columns for size in column.sizes]
    # A time of day that never changes still differs in its last bits, which scaling would magnify.
    dated = [column.kind == "date" for column in columns for _ in column.sizes]
    values[:, dated] = values[:, dated].round(9)
    if not goal.classes:
        mean, scale = mean_and_scale(actual)
        goal = attrs.evolve(goal, mean=mean, scale=scale)
    return Schema(columns, Features.fit(values, sizes, bins), goal, table.dialect, VERSION)


def _check_unchanged(
    stored: Schema, table: Table, target: str, task: Task, ignored: list[str], folder: object
) -> None:
    def spelled(names: Sequence[str]) -> list[str]:
        return sorted({table.get(name) or name for name in names})

    labelled = set(map(table.find, table.options.categorical))
    amounts = spelled([column.name for column in stored.columns if column.kind != "text"])
    for what, was, now in (
        ("the target", spelled([stored.target.name])[0], target),
        ("the task", stored.target.task, task),
        ("the ignored columns", spelled(stored.dialect["ignored"]), spelled(ignored)),
        ("numbers or dates in", amounts, [name for name in amounts if name not in labelled]),
    ):
        if was != now:
            raise tl.UsageError(
                f"The run in {folder} has {what} {was!r}, which cannot change to {now!r}. "
                f"To start afresh, use another run folder."
            )
