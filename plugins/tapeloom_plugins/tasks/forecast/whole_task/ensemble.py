"""The file's outputs, by tracing the forecaster's own windows and blend."""

import functools
from typing import cast

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.translating import translate
from tapeloom_plugins.formats.onnx.whole_task import TaskFile, Value, concatenate, where
from tapeloom_plugins.formulas.expressions import Expression, leaf
from tapeloom_plugins.formulas.recording import explaining
from tapeloom_plugins.formulas.tracer import Tracer, expression_of
from tapeloom_plugins.tasks.forecast import outliers, versions
from tapeloom_plugins.tasks.forecast.clock import CYCLES, HARMONICS
from tapeloom_plugins.tasks.forecast.ensemble import Ensemble
from tapeloom_plugins.tasks.forecast.network import MEMBERS
from tapeloom_plugins.tasks.forecast.whole_task.cleaning import Track, read_track
from tapeloom_plugins.tasks.forecast.windows import Slots, Windows
from tapeloom_plugins.tasks.table_files.onnx_columns import float_for


def write(model: tl.Model, file: TaskFile) -> None:
    """Write an input for each column, and the outputs `prediction` and `quantiles`."""
    ensemble = _writable(versions.from_model(model, "this model"))
    recipe, settings, horizon = ensemble.recipe, ensemble.settings, ensemble.settings.horizon
    change = recipe.unit or (ensemble.evaluation and ensemble.evaluation.mae["last_value"])
    dtype = float_for([end[1] for end in recipe.latest.values()], change or np.inf)
    # Few files need the series' name, so it becomes an input only when it is asked for.
    name_input = functools.cache(
        lambda: file.input(settings.series or "series", object, "The series' name.")
    )
    track = read_track(file, recipe, settings, dtype, name_input)
    if ensemble.negative and len(recipe.latest) > 1:
        negatives = name_input().look_up(dict.fromkeys(ensemble.negative, 1), 0).sum()
    else:
        negatives = track.values.constant(len(ensemble.negative))
    trace = _Trace(track.values)
    with explaining(write, "float64"):
        windows = _windows(track, ensemble, trace)
        inputs = {name: trace.value(each) for name, each in windows.network_inputs().items()}
        outputs = [trace.array(each, 1, MEMBERS, horizon) for each in file.network(model, inputs)]
        forecasts = ensemble.bounded(windows, outputs, trace.array(negatives + track.negatives) > 0)
        prediction = trace.value(forecasts["model"][0]).astype(dtype)
        file.output("prediction", prediction, [horizon], "The steps after the last value.")
        if levels := list(settings.quantiles):
            bounds = trace.value(forecasts["quantiles"][:, 0]).astype(dtype).sorted()[0]
            meaning = "In the order of `quantiles` in the metadata."
            file.output("quantiles", bounds, [len(levels), horizon], meaning)
            file.metadata["quantiles"] = levels


class _Trace:
    """Passes arrays between the values of a file and traced NumPy code, as float64."""

    def __init__(self, value: Value) -> None:
        self._node = value.node.with_dtype("float64")
        self._written: dict[Expression, str] = {}

    def array(self, value: Value, *shape: int) -> tl.Array:
        name = value.astype("float64").name
        self._written[expression := leaf(name, shape)] = name
        return cast(tl.Array, Tracer(expression))

    def value(self, array: tl.Array) -> Value:
        outputs = [expression_of(array.astype("float64"))]
        (name,) = translate(self._node, outputs, written=self._written)
        return Value(self._node, name, np.dtype("float64"))


def _windows(track: Track, ensemble: Ensemble, trace: _Trace) -> Windows:
    """Return a batch of one: the window before the track's last `horizon` slots."""
    recipe, settings = ensemble.recipe, ensemble.settings
    filled = trace.array(track.values, count := recipe.reach + settings.horizon)
    columns = np.column_stack([filled, *(trace.array(each, count) for each in track.columns)])
    calendar = [columns[:, :0]]
    for cycle in recipe.cycles:
        assert track.times is not None
        # In float32, because ONNX Runtime long had no cosine of float64.
        turns = (track.times / CYCLES[cycle] % 1)[:, None] * HARMONICS % 1
        angles = (2 * np.pi * turns).astype("float32")
        calendar += [trace.array(angles.apply(f), count, len(HARMONICS)) for f in ("Sin", "Cos")]
    shifts = trace.array(track.shifts, count).astype("int64") if track.shifts else None
    covariates = recipe.encode(columns[:, 1:])
    slots = Slots(recipe, settings, filled, covariates, np.hstack(calendar), shifts)
    gaps = np.isnan(filled[None, : recipe.reach])
    unbroken = np.where(gaps, np.arange(recipe.reach)[::-1], recipe.reach).min(axis=1)

    def repair(past: tl.Array) -> tl.Array:
        return trace.array(_without_outliers(trace.value(past[0])), recipe.window)[None]

    return Windows(slots, np.array([recipe.reach]), unbroken, repair)


def _without_outliers(past: Value) -> Value:
    """Return what `outliers.without_outliers` does. That sorts, so it cannot be traced."""
    ordered, count = where(past.is_nan(), np.inf, past).sorted()[0], (~past.is_nan()).count()
    spared = (count // outliers.VALUES_PER_OUTLIER).minimum(outliers.MOST_OUTLIERS)
    low, high = ordered[spared], ordered[count - 1 - spared]
    reach = where(high > low, outliers.FENCE * (high - low), np.inf)
    ordinary = (past >= low - reach) & (past <= high + reach)
    following = concatenate([past[ordinary], [np.nan]])[ordinary.cumsum()[:-1]]
    return where(following.is_nan(), past, following)


def _writable(trained: versions.Trained) -> Ensemble:
    if not isinstance(trained, Ensemble):
        raise tl.UsageError(
            "--whole-task cannot write the first forecaster, an LSTM. "
            "`tapeloom forecast retrain` turns it into today's model."
        )
    if (clock := trained.recipe.clock).gathering:
        raise tl.UsageError(
            f"--whole-task cannot write the gathering of irregular rows into steps of {clock}, "
            "which this forecaster was trained with. Resample the rows to that step, and train "
            "again."
        )
    return trained
