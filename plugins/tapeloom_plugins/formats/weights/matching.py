"""Copying the weights whose names and shapes match a model's."""

from collections.abc import Mapping

import tapeloom as tl
from tapeloom.extend import WeightReport


def copy_weights(
    model: tl.Model, weights: Mapping[str, tl.Array], origin: str, *, partial: bool
) -> WeightReport:
    """Copy `weights`, which came from `origin`. Unless `partial`, all match or none is copied."""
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
