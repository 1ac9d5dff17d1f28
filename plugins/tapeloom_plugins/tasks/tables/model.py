"""The public face of a table model."""

import os
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, checked
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.shared.curves import model_with_curve
from tapeloom_plugins.tasks.shared.notes import tell
from tapeloom_plugins.tasks.table_files import ReadingOptions
from tapeloom_plugins.tasks.tables.calibration import log_softmax
from tapeloom_plugins.tasks.tables.recipe import TableRecipe
from tapeloom_plugins.tasks.tables.run import TableRun
from tapeloom_plugins.tasks.tables.schema import Schema
from tapeloom_plugins.tasks.tables.scores import score
from tapeloom_plugins.tasks.tables.target import Task


@attrs.frozen(eq=False)
class TablePrediction(Picklable):
    """What a model makes of each row of a table.

    Attributes:
        values: The labels or numbers, of shape (rows,).
        probabilities: Of shape (rows, classes), in the order of `classes`; None for regression.
        notes: What was assumed or left out in reading the table.
    """

    values: tl.Array
    probabilities: tl.Array | None
    notes: tuple[str, ...]


class TableModel(Picklable):
    """A classifier or regressor of raw rows.

    A table is a CSV or xlsx path, a DataFrame, a dict of columns, a list of rows or one row as a
    dict. Notes on how it was read also go to the `tapeloom` logger, as warnings.

    Attributes:
        model: The network, for `tl.save` and the like. Its metadata holds all the rest.
        task: `"classification"` or `"regression"`.
        target: The name of the predicted column.
        columns: The names of the columns that it reads.
        classes: The labels; empty for regression.
    """

    def __init__(self, model: tl.Model) -> None:
        self.model: tl.Model = checked("A TableModel's model", model, tl.Model)
        self._schema = schema = Schema.of(model)
        self.task, self.target = schema.target.task, schema.target.name
        self.columns = tuple(column.name for column in schema.columns)
        self.classes = tuple(schema.target.labels)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_schema": None}  # So that a pickle names no private class.

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._schema = Schema.of(self.model)

    def __repr__(self) -> str:
        return f"<TableModel: {self.task} of {self.target!r} from {len(self.columns)} columns>"

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "TableModel":
        """Return the table model in a file or run folder. `options` are those of `tl.load`."""
        return cls(tl.load(path, **options))

    @classmethod
    def train(
        cls,
        data: object,
        target: str | int,
        *,
        task: Task | None = None,
        ignore: Sequence[str | int] = (),
        validation: object = None,
        reading: ReadingOptions | None = None,
        recipe: TableRecipe | None = None,
        run: str | os.PathLike[str] | None = None,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        max_seconds: float | None = None,
        save_every: int | None = None,
        callbacks: Sequence[tl.Callback] = (),
        allow_changes: bool = False,
        seed: int = 0,
        precision: str | None = None,
        backend: str | None = None,
        threads: int | None = None,
        strategy: Strategy | str | None = None,
    ) -> "TableModel":
        """Learn the column `target`, a name or position, from all others but those to `ignore`.

        It saves in and resumes from the folder `run` if one is given. Without a `validation`
        table, some rows are held out. The other options are those of `tl.Model`, `tl.Trainer` and
        its `fit`.
        """
        training = TableRun(
            data,
            checked("target", target, str | int),
            task=checked("task", task, Task | None),
            ignore=[ignore] if isinstance(ignore, str | int) else ignore,
            validation=validation,
            reading=reading,
            recipe=checked("recipe", recipe, TableRecipe | None) or TableRecipe(),
            folder=run,
            seed=seed,
            precision=precision,
            backend=backend,
            threads=threads,
            strategy=strategy,
        )
        training.fit(
            max_steps=max_steps,
            max_epochs=max_epochs,
            max_seconds=max_seconds,
            save_every=save_every,
            callbacks=callbacks,
            allow_changes=allow_changes,
        )
        model = model_with_curve(training.trainer)
        model.metadata["report"]["notes"] = training.notes
        return cls(model)

    def predict(self, data: object, *, reading: ReadingOptions | None = None) -> TablePrediction:
        """Predict every row of a table, which may lack the target. Safe from any thread."""
        schema, target = self._schema, self._schema.target
        table = schema.open(data, reading)
        outputs = schema.features.predict(self.model, schema.values(table))
        tell(notes := tuple(table.notes))
        if not target.classes:
            return TablePrediction(outputs[:, 0] * target.scale + target.mean, None, notes)
        labels = np.array(self.classes, object if isinstance(self.classes[0], str) else None)
        return TablePrediction(labels[outputs.argmax(axis=1)], np.exp(log_softmax(outputs)), notes)

    def score(self, data: object, *, reading: ReadingOptions | None = None) -> dict[str, float]:
        """Compare predictions with the table's own targets.

        Returns:
            `rows`, and either `accuracy`, `log_loss` and `baseline_accuracy`, or `rmse`, `mae`
            and `baseline_rmse`. The baseline is the best constant for these rows.
        """
        schema = self._schema
        table = schema.open(data, reading)
        rows, actual = schema.targets(table)
        outputs = schema.features.predict(self.model, schema.values(table)[rows])
        tell(table.notes)
        return score(schema.target, outputs, actual)
