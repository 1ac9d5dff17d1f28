"""Exporters of any layer or activation, which trace its forward code."""

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.cells import check_usual_driver
from tapeloom_plugins.formats.onnx.exporting.translating import translate
from tapeloom_plugins.formats.onnx.exporting.writing import Export
from tapeloom_plugins.formulas import operations, tracing
from tapeloom_plugins.formulas.calls import precision_of
from tapeloom_plugins.formulas.recurrences import trace_cell


def traced_activation(node: Export, owner: type[tl.Activation] | None = None) -> str:
    """Export an activation: by default its own `forward`, or else that of a parent class."""
    y = operations.unbroadcast(tracing.trace_activation(node.layer, node.dtype, owner))
    name = translate(node, {"y": y}, {"x": node.input})["y"]
    return name if y.shape else node.add("Expand", name, node.add("Shape", node.input))


def traced_layer(node: Export, site: tl.Site) -> list[str]:
    """Export a layer, so that it is right at every size at which it can run."""
    if isinstance(node.layer, tl.Cell):
        check_usual_driver(node.layer)
        outputs = trace_cell(site, hoist=True)
    else:
        outputs = tracing.trace_layer(site, branching=True).outputs
    leaves = {f"parameter {role}": name for role, name in node.parameters.items()}
    leaves |= {f"state {role}": name for role, name in node.state.items()}
    leaves |= {f"input {at}": name for at, name in enumerate(node.inputs)}
    names = translate(node.with_dtype(precision_of(site)), outputs, leaves)
    node.next_state.update({role: names[f"next state {role}"] for role in node.state})
    return [names[f"output {at}"] for at in range(len(site.outputs))]
