"""What `estimate` returns."""

import collections
import os
from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, checked, import_extra
from tapeloom.internal import Data, Picklable, count_rows, is_ragged, take_rows
from tapeloom_plugins.display.tables import as_figures, as_html
from tapeloom_plugins.parts.copying import with_graph
from tapeloom_plugins.tasks.estimate.solving import NOTES, STATUSES
from tapeloom_plugins.tasks.estimate.vectors import labels, pack, unpack
from tapeloom_plugins.training.sources.rows import Rows

_KEY, _VERSION = "estimate", 1
_MOST_LINES = 40


@attrs.frozen(eq=False, repr=False)
class Estimate(Picklable):
    """Estimates with their standard errors. Print it for a table.

    With `each=True` every result has a first axis of rows, and `fit[row]` is one row's estimate.
    An error is NaN where there is none to give: see `status` and `notes`.
    """

    _model: tl.Model  # Its metadata holds all the rest.

    @classmethod
    @np.errstate(over="ignore")  # A fit that ran away may not fit a float32 model.
    def _of(
        cls, model: tl.Model, outcome: Mapping[str, tl.Array], shapes: Mapping[str, tl.Shape]
    ) -> Self:
        """Return a copy of `model` with a solver's outcome. With many rows, its own are NaN."""
        model, arrays = model.clone(), {name: np.asarray(x) for name, x in outcome.items()}
        sizes = {name: list(shape) for name, shape in shapes.items()}
        model.metadata[_KEY] = {"version": _VERSION, "shapes": sizes, "outcome": arrays}
        for name, value in unpack(arrays["point"], shapes).items():
            if name in model.parameters:
                model.parameters[name] = np.nan if arrays["loss"].ndim else value
        return cls(model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Return an estimate that was saved. It takes the options of `tl.load`."""
        saved = (model := tl.load(path, **options)).metadata.get(_KEY)
        if not isinstance(saved, dict) or "outcome" not in saved:
            raise tl.FileError(f"{path} holds a model, but no estimate. Use tapeloom.load.")
        if saved["version"] != _VERSION:
            raise tl.FileError(f"{path} holds an estimate from a later release. Upgrade Tapeloom.")
        return cls(model)

    def save(self, path: str | os.PathLike[str], *, backup: bool = False) -> None:
        """Save the model and all the results in one `.tape` file, atomically."""
        if not os.fspath(path).endswith(".tape"):
            raise tl.UsageError(
                f"An estimate is saved as a .tape file, but got {os.fspath(path)!r}. For the model "
                "alone in another format, use tapeloom.save(fit.model, path)."
            )
        tl.save(self._model, path, backup=backup)

    @property
    def _outcome(self) -> Mapping[str, tl.Array]:
        return self._model.metadata[_KEY]["outcome"]  # type: ignore[no-any-return]

    @property
    def _shapes(self) -> dict[str, tl.Shape]:
        return {name: tuple(shape) for name, shape in self._model.metadata[_KEY]["shapes"].items()}

    @property
    def _is_each(self) -> bool:
        return self._outcome["loss"].ndim > 0

    def _by_row(self, array: tl.Array) -> Any:
        return array if self._is_each else np.asarray(array).item()

    @property
    def model(self) -> tl.Model:
        """The model with the estimates as its weights."""
        if self._is_each:
            raise tl.UsageError("Each row has a model of its own. Take one with fit[row].model.")
        return self._model

    @property
    def parameters(self) -> dict[str, tl.Array]:
        """The estimates by name, in float64."""
        return unpack(self._outcome["point"], self._shapes)

    @property
    def standard_errors(self) -> dict[str, tl.Array]:
        """Their standard errors."""
        return unpack(self._outcome["errors"], self._shapes)

    @property
    def notes(self) -> dict[str, tl.Array]:
        """Why an element has no error: it is at a bound or a kink, or "undetermined"."""
        return unpack(np.array(NOTES)[self._outcome["notes"].astype(int)], self._shapes)

    @property
    def names(self) -> list[str]:
        """A name for each element of the parameters, in the order of `covariance`."""
        return labels(self._shapes)

    @property
    def covariance(self) -> tl.Array:
        """The estimates' covariance matrix."""
        if not (found := self._outcome["covariance"]).shape[-1]:
            raise tl.UsageError(
                f"No covariance is kept for {len(self.names):,} parameters: the most is 2,000, or "
                "100 with each=True. Estimate one row alone, or use LossFunction.hessian."
            )
        return found

    @property
    def loss(self) -> Any:
        """The sum of the items' losses at the estimates."""
        return self._by_row(self._outcome["loss"])

    @property
    def status(self) -> Any:
        """How the fit ended: "converged", "stalled", "iteration limit", "failed" and so on."""
        return self._by_row(np.array(STATUSES)[self._outcome["status"].astype(int)])

    @property
    def converged(self) -> Any:
        """Whether the gradient and the curvature show an optimum."""
        return self.status == "converged"

    @property
    def iterations(self) -> Any:
        """How many times the loss was evaluated from the best start."""
        return self._by_row(self._outcome["iterations"].astype(int))

    def intervals(self, level: float = 0.95) -> dict[str, tuple[tl.Array, tl.Array]]:
        """Return each parameter's (low, high): by Student's t for least squares, or else normal."""
        special, outcome = import_extra("scipy.special", "estimate", "An interval"), self._outcome
        share = (1 + checked("level", level, tl.Fraction)) / 2
        freedom = np.minimum(outcome["freedom"], 1e15)[..., None]
        reach = special.stdtrit(freedom, share) * outcome["errors"]
        low, high = (unpack(outcome["point"] + x, self._shapes) for x in (-reach, reach))
        return {name: (low[name], high[name]) for name in low}

    def __getitem__(self, row: int) -> "Estimate":
        if not self._is_each:
            raise tl.UsageError(
                "This is one fit to all the rows. Use parameters[name] for a value."
            )
        outcome = {name: array[checked("row", row, int)] for name, array in self._outcome.items()}
        return self._of(self._bare(), outcome, self._shapes)

    def _bare(self) -> tl.Model:
        """Return a copy of the model without the results, which grow with the rows."""
        return with_graph(self._model, self._model.graph, metadata=False)

    def predict(self, inputs: Data, *, batch_size: int | None = None) -> Any:
        """Return the model's outputs. With `each=True`, every row runs with its own estimates."""
        if not self._is_each:
            return self._model.predict(inputs, batch_size=batch_size)
        model, graph, parameters = self._bare(), self._model.graph, self.parameters
        rows = _single_rows(graph, inputs)
        if len(rows) != len(self.loss):
            raise tl.UsageError(
                f"There are estimates for {len(self.loss)} rows, but the inputs have {len(rows)}. "
                "To use one row's on other data, call fit[row].predict."
            )
        found: dict[str, Any] = {name: [] for name in graph.outputs}
        for at, row in enumerate(rows):
            for name in parameters.keys() & model.parameters.keys():
                model.parameters[name] = parameters[name][at]
            outputs = model.predict(row)
            for name, each in found.items():
                output = np.atleast_1d(outputs[name] if len(found) > 1 else outputs)
                each.append(output.take(0, graph.output_batch_axes.get(name, 0)))
        for name, each in found.items():
            if len({output.shape for output in each}) == 1:
                found[name] = np.stack(each, graph.output_batch_axes.get(name, 0))
        return found if len(found) > 1 else found.popitem()[1]

    def __repr__(self) -> str:
        return f"{self._headline()}\n{as_figures(self._table())}"

    def _repr_html_(self) -> str:
        return f"<p>{self._headline()}</p>{as_html(self._table())}"

    def _headline(self) -> str:
        if not self._is_each:
            ending = f"{self.status.capitalize()} after {self.iterations} iterations"
            return f"{ending}, at a loss of {self.loss:.10g}."
        counts = collections.Counter(self.status.tolist()).most_common()
        return f"{len(self.loss):,} fits: {', '.join(f'{n:,} {k}' for k, n in counts)}."

    def _table(self) -> list[list[str]]:
        point, errors, notes = (self._outcome[k] for k in ("point", "errors", "notes"))
        if self._is_each:
            head = ["parameter", "median", "median error", "2.5% of rows", "97.5% of rows", ""]
            figures = [
                _quantile(point, 0.5),
                _quantile(errors, 0.5),
                *(_quantile(point, q) for q in (0.025, 0.975)),
            ]
            counts = {note: (notes == at).sum(0) for at, note in enumerate(NOTES) if note}
            remarks = [
                ", ".join(f"{n[at]:,} {k}" for k, n in counts.items() if n[at])
                for at in range(point.shape[1])
            ]
        else:
            head = ["parameter", "estimate", "standard error", "95% from", "to", ""]
            figures = [point, errors, *map(pack, zip(*self.intervals().values(), strict=True))]
            remarks = [NOTES[int(at)] for at in notes]
        lines = [
            [name, *(_figure(x, error=numbers[1]) for x in numbers), remark]
            for name, remark, *numbers in zip(self.names, remarks, *figures, strict=True)
        ]
        rest = [[f"and {len(lines) - _MOST_LINES:,} more", *[""] * 5]] * (len(lines) > _MOST_LINES)
        return [head, *lines[:_MOST_LINES], *rest]


def _figure(number: float, error: float) -> str:
    """Return six digits, or as many as reach the error's second. An error of rounding adds none."""
    is_precise = 1e-12 * abs(number) < error < 1e-4 * abs(number)
    digits = 3 + int(np.log10(abs(number) / error)) if is_precise else 6
    return "-" if np.isnan(number) else f"{number:.{digits}g}"


def _quantile(values: tl.Array, share: float) -> tl.Array:
    known = (column[~np.isnan(column)] for column in values.T)
    return np.array([np.quantile(column, share) if column.size else np.nan for column in known])


def _single_rows(graph: Graph, inputs: Data) -> list[Data]:
    """Return the inputs as batches of one row."""
    if is_ragged(inputs):
        table = Rows(tl.Batch(inputs), graph, {})
        return [table.take([row]).inputs for row in range(table.count)]
    arrays, axes, names = graph.arrange(inputs), graph.batch_axes(), [s.name for s in graph.inputs]
    rows = (take_rows(arrays, axes, slice(at, at + 1)) for at in range(count_rows(arrays, axes)))
    return [dict(zip(names, row, strict=True)) for row in rows]
