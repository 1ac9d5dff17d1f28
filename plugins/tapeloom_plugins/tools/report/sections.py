"""The report's cards, or titled panels, for the learning curves and the task's results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

import tapeloom as tl
from tapeloom_plugins.tools.report import charts
from tapeloom_plugins.tools.report.markup import section, table, tag

_MOST_CLASSES = 40
_SAMPLES, _SAMPLE_LENGTH = 3, 300


def learning(history: Sequence[Mapping[str, Any]]) -> Markup:
    """Return a card with a chart of each quantity in the history, and its last values."""
    last = {key: value for record in history for key, value in record.items()}
    last = {key: value for key, value in last.items() if isinstance(value, int | float)}
    figures = []
    for name in dict.fromkeys(key.removeprefix("validation_") for key in last):
        if name not in ("step", "epoch"):
            keys = [key for key in (name, f"validation_{name}") if key in last]
            caption = ", ".join(f"{key} {last[key]:.4g}" for key in keys)
            chart = charts.curves(history, name)
            figures.append(tag("figure", chart, tag("figcaption", f"Last: {caption}")))
    empty = tag("p", "No history was recorded with this model.")
    content = tag("div", *figures, class_="charts") if figures else empty
    return section("Learning curves", content, narrow=len(figures) < 2)


def task(model: tl.Model) -> Iterator[Markup]:
    """Yield a card for each result that the model's task stored in `metadata["report"]`."""
    shown = model.metadata.get("report", {})
    if "forecast" in shown:
        yield _forecast(shown["forecast"])
    if "confusion" in shown:
        yield _confusion(shown["confusion"]["labels"], np.array(shown["confusion"]["counts"]))
    if "scatter" in shown:
        chart = charts.scatter(shown["scatter"]["actual"], shown["scatter"]["predicted"])
        yield section("Predicted against actual", tag("div", chart, class_="charts"), narrow=True)
    if "text" in model.metadata:
        writer = tl.tasks.TextModel(model)
        samples = (writer.sample(_SAMPLE_LENGTH, seed=seed) for seed in range(_SAMPLES))
        yield section("Text samples", *(tag("pre", sample) for sample in samples))
    if "scores" in shown:
        heading, *rows = shown["scores"]["cells"]
        verdict = tag("p", shown["scores"].get("verdict", ""))
        yield section("Validation", table(heading, rows, "scores"), verdict, narrow=True)


def notes(model: tl.Model) -> Iterator[Markup]:
    """Yield a card of what the task noticed in the data, if it noticed anything."""
    if lines := model.metadata.get("report", {}).get("notes"):
        yield section("Notes on the data", tag("ul", *(tag("li", line) for line in lines)))


def _forecast(shown: Mapping[str, Any]) -> Markup:
    series = f" of series {shown['series']}" if shown["series"] else ""
    caption = (
        f"{shown['target']}{series} on the last validation rows, as forecasts with a horizon of "
        f"{shown['horizon']} laid end to end."
    )
    if shown["quantiles"]:
        caption += f" Quantiles: {', '.join(shown['quantiles'])}."
    figure = tag("figure", charts.forecast(shown), tag("figcaption", caption))
    return section("Forecast against actual", figure)


def _confusion(labels: Sequence[str], counts: tl.Array) -> Markup:
    """Shade each cell by its share of the row, so that a rare class shows as well as any."""
    totals = counts.sum(axis=1)
    caption = (
        f"Rows are actual classes and columns predicted ones. "
        f"{counts.trace():,} of {totals.sum():,} are right."
    )
    chosen = np.sort(np.argsort(-totals, kind="stable")[:_MOST_CLASSES])
    if len(chosen) < len(labels):
        caption += f" The {len(chosen)} commonest of {len(labels):,} classes are shown."
    rows = [tag("tr", tag("td"), *(tag("th", labels[column]) for column in chosen))]
    for row in chosen:
        cells = []
        for count in counts[row, chosen]:
            share = count / max(totals[row], 1)
            style = f"background:rgba(37,99,235,{share:.2f})" + ";color:white" * int(share > 0.6)
            cells.append(tag("td", f"{count:,}", style=style))
        rows.append(tag("tr", tag("th", labels[row]), *cells))
    matrix = tag("table", *rows, class_="confusion")
    return section("Confusion matrix", matrix, tag("p", caption), narrow=len(chosen) <= 4)
