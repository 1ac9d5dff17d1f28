"""Copying the weights whose names and shapes match a model's."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.extend import WeightReport, read_snapshot, reader_for, upgrade
from tapeloom.internal import weights_for_use
from tapeloom_plugins.formats.weights.pytorch_names import rename


def load_weights(
    model: tl.Model,
    origin: str | os.PathLike[str] | tl.Model | Mapping[str, ArrayLike],
    partial: bool,
    options: Mapping[str, Any],
) -> WeightReport:
    """Do the work of `tapeloom.load_weights`."""
    if isinstance(origin, tl.Model | Mapping) and options:
        given = type(origin).__name__
        raise tl.UsageError(f"{list(options)} are options for a file, but a {given} was given.")
    if isinstance(origin, tl.Model):
        return _copy(model, origin.parameters.on_host(), repr(origin), partial)
    if isinstance(origin, Mapping):
        arrays = {str(name): _numbers(name, given) for name, given in origin.items()}
        return _copy(model, rename(arrays, model.graph), "the dict", partial)
    snapshot = upgrade(read_snapshot(origin, **options), optimizer=False)
    weights: Mapping[str, tl.Array] = weights_for_use(snapshot)
    if "graph" not in snapshot:
        weights = reader_for(origin, **options).weights_for(model, weights)
    return _copy(model, weights, str(origin), partial)


def _numbers(name: str, given: ArrayLike) -> tl.Array:
    """Return a copy, as `given` may be a view of a parameter that is about to be set."""
    advice = "Give a flat dict of arrays or nested lists, such as a state_dict."
    try:
        array = np.asarray(given).copy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise tl.UsageError(f"The weight {name!r} is not an array: {error}. {advice}") from error
    if array.dtype.kind not in "biuf":
        raise tl.UsageError(
            f"The weight {name!r} should hold real numbers, not {given!r:.60}. {advice}"
        )
    return array


def _copy(
    model: tl.Model, weights: Mapping[str, tl.Array], origin: str, partial: bool
) -> WeightReport:
    needed = {name: array.shape for name, array in model.parameters.items()}
    stored = {name: array.shape for name, array in weights.items()}
    common = [name for name in needed if name in stored]
    report = WeightReport(
        loaded=tuple(name for name in common if stored[name] == needed[name]),
        missing=tuple(name for name in needed if name not in stored),
        unused=tuple(name for name in stored if name not in needed),
        mismatched={
            name: (stored[name], needed[name]) for name in common if stored[name] != needed[name]
        },
    )
    complete = not (report.missing or report.unused or report.mismatched)
    if not report.loaded or not (complete or partial):
        raise tl.UsageError(
            f"The weights in {origin} do not fit the model. Missing: {list(report.missing)}. "
            f"Unused: {list(report.unused)}. Stored and needed shapes: {report.mismatched}. "
            "Name the layers alike, or pass partial=True to take those that match."
        )
    for name in report.loaded:
        model.parameters[name] = weights[name]
    return report
