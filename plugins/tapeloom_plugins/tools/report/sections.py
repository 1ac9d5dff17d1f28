"""The report's cards, or titled panels, for the learning curves and the task's results."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import counted, listed
from tapeloom_plugins.tasks.tables.schema import Schema
from tapeloom_plugins.tools.report import charts
from tapeloom_plugins.tools.report.markup import section, table, tag
from tapeloom_plugins.tools.report.wording import cell, number, plain_name

_MOST_CLASSES = 40
_SAMPLES, _SAMPLE_LENGTH = 3, 300


def data(model: tl.Model) -> Iterator[Markup]:
    """Yield a card that names what a task's model predicts, and from which columns."""
    facts: dict[str, Sequence[str]] = {}
    match model.metadata:
        case {"table": {"features": _}}:
            schema = Schema.of(model)
            used = {schema.target.name, *(column.name for column in schema.columns)}
            unused = [name for name in schema.dialect["names"] if name not in used]
            facts = {"Target": [schema.target.name], **schema.groups(), "Not used": unused}
        case {"forecast": {"settings": settings}}:
            facts = {
                "Target": [settings["target"] or "the value"],
                "Horizon": [counted(settings["horizon"], "step")],
                "Time": settings["time"],
                "Series": [settings["series"]] if settings["series"] else [],
                "Covariates": settings["covariates"],
                "Known in advance": settings.get("future"),
            }
        case {"text": {"alphabet": {"symbols": symbols}, "classes": classes}}:
            facts = {"Target": [f"the next of {len(symbols):,} characters"], "Classes": classes}
    items = [
        tag("dt", key) + tag("dd", listed(names, str)) for key, names in facts.items() if names
    ]
    if items:
        yield section("Data", tag("dl", *items))


def learning(history: Sequence[Mapping[str, float]], kept: int | None, model: tl.Model) -> Markup:
    """Return a card with a chart of each quantity in the history, and its values at `kept`."""
    reached = [record for record in history if kept is None or record["step"] <= kept] or history
    last = {key: value for record in reached for key, value in record.items()}
    keys = dict.fromkeys(
        key.removeprefix("validation_")
        for record in history
        for key, value in record.items()
        if isinstance(value, int | float) and key not in ("step", "epoch")
    )
    if "bits_per_char" in keys:
        keys.pop("loss", None)  # It is the same curve in other units.
    titles, figures = {name: plain_name(name) for name in keys}, []
    if target := model.metadata.get("table", {}).get("target"):
        titles["loss"] = "Log loss" if target["classes"] else "Squared error, over the variance"
    levels = model.metadata.get("forecast", {}).get("settings", {}).get("quantiles", ())
    titles |= {f"quantile_{at}_loss": f"Loss of the {q:g} quantile" for at, q in enumerate(levels)}
    for name in keys:
        lines = {"training": name, "validation": f"validation_{name}"}
        values = [f"{line} {number(last[key])}" for line, key in lines.items() if key in last]
        caption = f"At step {last['step']:,}: {', '.join(values)}" if values else ""
        title, chart = tag("h3", titles[name]), charts.curves(history, name, kept)
        figures.append(tag("figure", title, chart, tag("figcaption", caption)))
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
        target = model.metadata.get("table", {}).get("target")
        caption = tag("figcaption", f"Held-out rows of {target['name']}." if target else "")
        figure = tag("div", tag("figure", chart, caption), class_="charts")
        yield section("Predicted against actual", figure, narrow=True)
    if "text" in model.metadata:
        writer = tl.tasks.TextModel(model)
        samples = (writer.sample(_SAMPLE_LENGTH, seed=seed) for seed in range(_SAMPLES))
        yield section("Text samples", *(tag("pre", sample) for sample in samples))
    if "scores" in shown:
        of_task, cells = (
            bool(model.metadata.keys() & {"table", "forecast"}),
            shown["scores"]["cells"],
        )
        heading, *rows = ([cell(each, of_task=of_task) for each in row] for row in cells)
        verdict = shown["scores"].get("verdict", "")
        if of_task:
            verdict = re.sub(r"\d(\.\d+)?e[+-]\d+", lambda found: number(float(found[0])), verdict)
        yield section("Validation", table(heading, rows, "scores"), tag("p", verdict), narrow=True)


def notes(model: tl.Model) -> Iterator[Markup]:
    """Yield a card of the notes that a program has put in `metadata["report"]`, if any."""
    if lines := model.metadata.get("report", {}).get("notes"):
        yield section("Notes", tag("ul", *(tag("li", line) for line in lines)))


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
