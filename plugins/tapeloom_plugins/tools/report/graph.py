"""The model as a table of nodes, beside a drawing of the edges between them."""

import math

from markupsafe import Markup

import tapeloom as tl
from tapeloom_plugins.display.tables import as_shape
from tapeloom_plugins.tools.report.markup import section, table, tag

ROW_HEIGHT = 28
_NODE_X = 64


def graph(model: tl.Model) -> Markup:
    """Return the card with each node's inputs, output shape and parameter count."""
    summary = model.summary()
    rows = summary.rows
    places = {row.name: place for place, row in enumerate(rows)}
    places |= {value: places[node.name] for node in model.graph.nodes for value in node.outputs}
    edges = [
        _edge(places[source], place)
        for place, row in enumerate(rows)
        for source in row.inputs
        if source in places
    ]
    dots = [
        tag("circle", cx=_NODE_X, cy=_middle(place), r=5, class_="" if row.inputs else "input")
        for place, row in enumerate(rows)
    ]
    drawing = tag("svg", *edges, *dots, width=_NODE_X + 10, height=ROW_HEIGHT * (len(rows) + 1))
    cells = [
        [row.name, row.layer, ", ".join(row.inputs), as_shape(row.shape), f"{row.parameters:,}"]
        for row in rows
    ]
    nodes = table(["node", "layer", "from", "output", "parameters"], cells, "nodes")
    return section("Graph", tag("div", drawing, nodes, class_="graph"))


def _middle(place: int) -> float:
    return (place + 1.5) * ROW_HEIGHT  # The heading comes first.


def _edge(source: int, target: int) -> Markup:
    """Draw the edge between two rows: straight for neighbours, and curved around any others."""
    x = _NODE_X - min(80, 26 * math.sqrt(abs(target - source - 1)))
    top, bottom = _middle(source), _middle(target)
    return tag("path", d=f"M{_NODE_X} {top} C{x:.0f} {top} {x:.0f} {bottom} {_NODE_X} {bottom}")
