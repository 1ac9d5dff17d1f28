"""What a trained forecaster keeps in its metadata for the HTML report."""

from typing import Any

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.clock import spell
from tapeloom_plugins.tasks.forecast.ensemble import Ensemble
from tapeloom_plugins.tasks.forecast.joining import Joined
from tapeloom_plugins.tasks.forecast.recipe import disguised
from tapeloom_plugins.tasks.forecast.results import Evaluation

_PLOTTED_STEPS = 360


def report_of(
    evaluation: Evaluation, ensemble: Ensemble, joined: Joined, origins: tl.Array
) -> dict[str, object]:
    """Return the scores, and one series' latest forecasts from the validation `origins`."""
    scores = {"cells": evaluation.cells(), "verdict": evaluation.summary}
    report: dict[str, object] = {"scores": scores}
    if not origins.size:
        return report
    settings, horizon, owners = ensemble.settings, joined.horizon, joined.owners(origins)
    track, origins = joined.tracks[owners[0]], origins[owners == owners[0]]
    behind = origins[-1] - origins
    origins = origins[(behind % horizon == 0) & (behind <= max(0, _PLOTTED_STEPS - horizon))]
    forecasts, slots = ensemble.forecast(joined, origins), joined.ahead(origins).ravel()
    levels = zip(settings.quantiles, forecasts["quantiles"], strict=True)
    inside = slots < joined.starts[owners[0]] + len(track)
    plotted = {
        "target": settings.target or "value",
        "series": track.name,
        "horizon": horizon,
        "times": spell(track.times[slots[inside] - joined.starts[owners[0]]]),
        "actual": joined.observed[slots[inside]],
        "predicted": forecasts["model"].ravel()[inside],
        "quantiles": {f"{level:g}": bound.ravel()[inside] for level, bound in levels},
    }
    return report | {"forecast": plotted}


def shareable(metadata: dict[str, Any]) -> dict[str, object]:
    """Return a forecaster's metadata without its chart's rows, its notes and its last values."""
    match metadata["forecast"]:
        case {"recipe": dict(recipe), "evaluation": evaluation} as saved:
            ends = recipe.get("latest", {})
            latest = {name: disguised(*end) if len(end) == 2 else end for name, end in ends.items()}
            evaluation = evaluation and evaluation | {"notes": []}
            saved = {**saved, "recipe": recipe | {"latest": latest}, "evaluation": evaluation}
            report = metadata.get("report", {})
            kept = {key: report[key] for key in report if key not in ("forecast", "notes")}
            return metadata | {"forecast": saved, "report": kept}
    return metadata
