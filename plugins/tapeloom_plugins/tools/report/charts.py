"""Charts as embedded SVG images.

They use no pyplot and no rcParams, so the host program's plots are left alone. Users' names go
in the captions around them, where the browser has fonts for every script.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from markupsafe import Markup

from tapeloom.extend import import_extra
from tapeloom_plugins.tools.report.markup import tag
from tapeloom_plugins.tools.report.wording import plain_name, tick

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BLUE, _ORANGE, _INK, _RULE = "#2563eb", "#ea580c", "#334155", "#e2e8f0"
_MOST_POINTS = 2000
_DOTS_PER_INCH = 200  # Single rows are drawn as pixels: a path would hold their exact values.


def curves(history: Sequence[Mapping[str, float]], name: str, kept: int | None) -> Markup:
    """Draw one quantity of the history, for training and validation, and the `kept` step."""
    axes, drawn = _axes(4.6, 2.7), []
    lines = (name, "training", _BLUE), (f"validation_{name}", "validation", _ORANGE)
    for key, label, colour in lines:
        if points := [(record["step"], record[key]) for record in history if key in record]:
            steps, values = np.array(points, float).T
            axes.plot(steps, values, color=colour, label=label, marker="." * (len(steps) < 50))
            drawn += list(values[np.isfinite(values)])
    if drawn and 0 < 30 * min(drawn) < max(drawn):
        axes.set_yscale("log")
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(lambda value, _: tick(value, [value]))
    if kept is not None:
        axes.axvline(kept, color=_INK, linewidth=1, linestyle=":", label=f"kept: step {kept:,}")
    axes.set_xlabel("step", color=_INK)
    axes.locator_params(axis="x", integer=True, nbins=6)
    _legend(axes)
    return _image(axes, f"{plain_name(name)} by step")


def forecast(shown: Mapping[str, Any]) -> Markup:
    """Draw forecasts against actual values, with a band between the outermost quantiles."""
    axes, times = _axes(9.6, 2.8), shown["times"]
    steps, marker = np.arange(len(times)), "." * (len(times) < 50)
    axes.plot(steps, shown["actual"], color=_INK, linewidth=1, marker=marker, label="actual")
    axes.plot(steps, shown["predicted"], color=_BLUE, marker=marker, label="forecast")
    if bounds := list(shown["quantiles"].values()):
        other = bounds[-1] if len(bounds) > 1 else shown["predicted"]
        axes.fill_between(steps, bounds[0], other, label="interval", color=_BLUE, alpha=0.18, lw=0)
    ticks = steps[:: -(-len(steps) // 5)]
    axes.set_xticks(ticks, [times[tick] for tick in ticks], parse_math=False, usetex=False)
    for drawn in (*axes.lines, *axes.collections):
        drawn.set_rasterized(True)
    _legend(axes)
    return _image(axes, "Forecast against actual")


def scatter(actual: Sequence[float], predicted: Sequence[float]) -> Markup:
    """Draw predicted against actual values, with the line on which they are equal."""
    axes, points = _axes(4.6, 4.2), np.array([actual, predicted], float)
    points = points[:, np.isfinite(points).all(axis=0)]
    across, up = points[:, :: points.shape[1] // _MOST_POINTS + 1]
    axes.scatter(across, up, 12, _BLUE, alpha=0.4, linewidths=0, rasterized=True)
    if points.size:
        ends = [points.min(), points.max()]
        axes.plot(ends, ends, color=_INK, linewidth=1, rasterized=True)
    axes.locator_params(nbins=5)
    axes.set_xlabel("actual", color=_INK)
    axes.set_ylabel("predicted", color=_INK)
    return _image(axes, "Predicted against actual")


def _axes(width: float, height: float) -> "Axes":
    figures = import_extra("matplotlib.figure", "plot", "A report")
    axes: Axes = figures.Figure((width, height), layout="constrained").subplots()
    axes.spines[:].set_visible(False)
    axes.grid(color=_RULE)
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0, colors=_INK, labelsize=9)
    axes.xaxis.set_major_formatter(lambda value, _: tick(value, axes.get_xticks()))
    axes.yaxis.set_major_formatter(lambda value, _: tick(value, axes.get_yticks()))
    return axes


def _legend(axes: "Axes") -> None:
    """Put the legend above the chart, where it can hide no line."""
    axes.legend(
        frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0, fontsize=9
    )


def _image(axes: "Axes", description: str) -> Markup:
    drawing = io.BytesIO()
    figure = cast("Figure", axes.figure)
    figure.savefig(
        drawing, format="svg", dpi=_DOTS_PER_INCH, transparent=True, metadata={"Date": None}
    )
    data = base64.b64encode(drawing.getvalue()).decode()
    return tag("img", alt=description, src=f"data:image/svg+xml;base64,{data}")
