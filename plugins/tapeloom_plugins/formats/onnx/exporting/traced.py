"""The exporters of any layer or activation, which trace its forward code.

The others are shorter routes for runtimes, and come back here where their operator falls short.
"""

import contextlib
from collections.abc import Iterator

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.translating import translate
from tapeloom_plugins.formats.onnx.exporting.writing import Draft, Export
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.calls import precision_of
from tapeloom_plugins.formulas.contracts import runs_on_our_driver
from tapeloom_plugins.formulas.recording import record
from tapeloom_plugins.formulas.recurrences import trace_cell
from tapeloom_plugins.formulas.tracer import has_exporter
from tapeloom_plugins.formulas.tracing import trace_activation
from tapeloom_plugins.layers.control.tracing import trace_node


def traced_activation(node: Export, owner: type[tl.Activation] | None = None) -> str:
    """Export an activation: by default its own `forward`, or else that of a parent class."""
    y = operations.unbroadcast(trace_activation(node.layer, node.dtype, owner))
    (name,) = translate(node, [y], {"x": node.input})
    return name if y.shape else node.add("Expand", name, node.add("Shape", node.input))


def traced(node: Export) -> list[str]:
    """Export a layer, so that it is right at every size at which it can run."""
    site, layer = node.site, node.layer
    assert site is not None
    check_usual_driver(layer)
    with keeping_activations(node.draft):
        if isinstance(layer, tl.Cell):
            outputs = trace_cell(site, hoist=True)
        else:
            method = type(layer).forward
            outputs = record(method, precision_of(site), lambda: trace_node(site), branching=True)
    leaves = {f"parameter {role}": name for role, name in node.parameters.items()}
    leaves |= {f"state {role}": name for role, name in node.state.items()}
    leaves |= {f"input {at}": name for at, name in enumerate(node.inputs)}
    written = translate(node.with_dtype(precision_of(site)), outputs.values(), leaves)
    names = dict(zip(outputs, written, strict=True))
    node.next_state.update({role: names[f"next state {role}"] for role in node.state})
    return [names[f"output {at}"] for at in range(len(site.outputs))]


@contextlib.contextmanager
def keeping_activations(draft: Draft) -> Iterator[None]:
    """Trace so that each activation that has an exporter stays one operation."""
    token = has_exporter.set(lambda each: bool(draft.exporter("activations", each)))
    try:
        yield
    finally:
        has_exporter.reset(token)


def check_usual_driver(layer: tl.Layer) -> None:
    """Refuse a cell that is more than its step."""
    if isinstance(layer, tl.Cell) and not runs_on_our_driver(layer):
        raise tl.UsageError(
            "runs its own loop over time, which tracing its step does not show. A plugin can give "
            "an exporter through the hook tapeloom_onnx_exporters."
        )
