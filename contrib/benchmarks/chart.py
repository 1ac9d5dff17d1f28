"""Draw the times that `steps.py --save` wrote: `python chart.py TIMES.json CHART.png`."""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rows import MAIN


def main(source: str, target: str) -> None:
    """Draw each main row's speed over its faster peer."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(MAIN))
    for shift, (cores, rows) in zip(
        (-0.2, 0.2), json.loads(Path(source).read_text()).items(), strict=False
    ):
        peers = [min(t for who, t in rows[name].items() if "tapeloom" not in who) for name in MAIN]
        ratios = [
            peer / rows[name]["tapeloom-numba"] for peer, name in zip(peers, MAIN, strict=True)
        ]
        bars = axes.bar(places + shift, ratios, 0.4, label=f"{cores} core{'s' * (cores != '1')}")
        axes.bar_label(bars, fmt="%.1f", fontsize=8, label_type="center", color="white")
    axes.hlines(
        [row.target for row in MAIN.values()], places - 0.4, places, "black", label="target"
    )
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xticks(places, list(MAIN))
    axes.set_ylabel("speed over the faster peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=3, loc="outside upper center")
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
