"""The blend of the network and the ridge, and the file's outputs."""

import functools

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.whole_task import TaskFile, stack, where
from tapeloom_plugins.tasks.forecast import versions
from tapeloom_plugins.tasks.forecast.ensemble import Ensemble
from tapeloom_plugins.tasks.forecast.whole_task.cleaning import read_slots
from tapeloom_plugins.tasks.forecast.whole_task.windows import Window
from tapeloom_plugins.tasks.table_files.onnx_columns import float_for


def write(model: tl.Model, file: TaskFile) -> None:
    """Write an input for each column, and the outputs `prediction` and `quantiles`."""
    ensemble = _writable(versions.from_model(model, "this model"))
    recipe, settings, share = ensemble.recipe, ensemble.settings, ensemble.network_share
    change = recipe.unit or (ensemble.evaluation and ensemble.evaluation.mae["last_value"])
    dtype = float_for([end[1] for end in recipe.latest.values()], change or np.inf)
    # Few files need the series' name, so it becomes an input only when it is asked for.
    name_input = functools.cache(
        lambda: file.input(settings.series or "series", object, "The series' name.")
    )
    slots = read_slots(file, recipe, settings, dtype, name_input)
    window = Window(slots, recipe, settings)
    if ensemble.negative and len(recipe.latest) > 1:
        was_negative = name_input().look_up(dict.fromkeys(ensemble.negative, 1), 0).sum() > 0
    else:
        was_negative = window.level.constant(bool(ensemble.negative), bool)
    floor = where(was_negative | slots.was_negative, -np.inf, 0)
    outputs = file.network(ensemble.network, window.network_inputs())
    network, *heads = (output[0].astype("float64").mean() for output in outputs)
    ridge = (window.ridge_inputs()[None] @ ensemble.ridge)[0]
    # A part that has no share is left out, and its weights with it.
    blend = {0.0: ridge, 1.0: network}.get(share, share * network + (1 - share) * ridge)
    learned = window.level + window.spread * blend
    forecast = where(window.history < ensemble.shortest, window.seasonal, learned)
    prediction = window.on_real_steps(forecast).maximum(floor).astype(dtype)
    file.output("prediction", prediction, [settings.horizon], "The steps after the last value.")
    if heads:
        bounds, shifts = [], ensemble.shifts or [0.0] * len(heads)
        for level, head, shift in zip(settings.quantiles, heads, shifts, strict=True):
            offset = window.spread * (head - network + shift)
            if ensemble.brackets and level != 0.5:
                offset = offset.minimum(0) if level < 0.5 else offset.maximum(0)
            bounds.append(window.on_real_steps(forecast + offset))
        file.output(
            "quantiles",
            stack(bounds).maximum(floor).astype(dtype).sorted()[0],
            [len(heads), settings.horizon],
            "In the order of `quantiles` in the metadata.",
        )
        file.metadata["quantiles"] = list(settings.quantiles)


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
