"""Exporters of the cells that ONNX has operators for. Any other is traced, and becomes a Scan."""

from collections.abc import Sequence
from typing import Any

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.traced import traced
from tapeloom_plugins.formats.onnx.exporting.writing import Export

# For each of ONNX's gates, ours: it has i, o, f, g for i, f, g, o, and z, r, n for r, z, n.
_GATE_ORDERS = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
# Runtimes disagree on how the settings of other activations are listed.
_ACTIVATIONS = {"ReLU": "Relu", "Tanh": "Tanh", "Sigmoid": "Sigmoid"}


def recurrent(node: Export) -> list[str]:
    """RNN, GRU and LSTM, unless they have resets or activations that ONNX's operators lack."""
    cell, name = node.layer, type(node.layer).__name__
    given = cell.by_role([value or None for value in node.inputs])
    if given.resets is not None or not _activations(name, cell):
        return traced(node)
    initial = list(node.state.values()) or list(given.initial_state)
    lengths = node.cast(1, "int32") if len(node.inputs) > 1 and node.inputs[1] else ""
    x = node.add("Transpose", node.input, perm=[1, 0, 2])
    sequence, final = _operator(name, node, x, lengths, initial)
    node.next_state.update(zip(node.state, final, strict=False))
    return [sequence if cell.return_sequences else final[0], *final[: len(node.outputs) - 1]]


def _activations(name: str, cell: Any) -> list[str] | None:
    gates = [] if name == "RNN" else [cell.gate_activation]
    functions = [*gates, *[cell.activation] * len(cell.states)]
    known = {getattr(tl.activations, ours): theirs for ours, theirs in _ACTIVATIONS.items()}
    if any(type(function) not in known for function in functions):
        return None
    return [known[type(function)] for function in functions] * len(cell.directions)


def _operator(
    name: str, node: Export, x: str, lengths: str, initial: Sequence[str]
) -> tuple[str, list[str]]:
    add, integers, cell = node.add, node.integers, node.layer

    def joined(names: list[str]) -> str:
        return names[0] if len(names) == 1 else add("Concat", *names, axis=0)

    def reordered(role: str) -> str:
        given = node.parameters[role]
        if cell.gates == 1:
            return given
        gates = node.add_many("Split", cell.gates, given, num_outputs=cell.gates)
        return joined([gates[at] for at in _GATE_ORDERS[name]])

    def stacked(*roles: str) -> str:
        parts = [joined([reordered(role + suffix) for role in roles]) for suffix in cell.directions]
        return joined([add("Unsqueeze", part, integers(0)) for part in parts])

    def by_direction(state: str) -> str:
        split = add("Reshape", state, integers(0, len(cell.directions), cell.units))
        return add("Transpose", split, perm=[1, 0, 2])

    sequence, *final = node.add_many(
        name,
        1 + len(cell.states),
        x,
        stacked("weight_ih"),
        stacked("weight_hh"),
        stacked("bias_ih", "bias_hh") if cell.bias else "",
        lengths,
        *map(by_direction, initial),
        hidden_size=cell.units,
        direction="bidirectional" if cell.bidirectional else "reverse" if cell.reverse else None,
        activations=_activations(name, cell),
        linear_before_reset=int(cell.reset_after) if name == "GRU" else None,
    )
    width = cell.units * len(cell.directions)
    if cell.return_sequences:
        sequence = add("Transpose", sequence, perm=[2, 0, 1, 3])
        sequence = add("Reshape", sequence, integers(0, 0, width))
    if cell.return_sequences and not (cell.return_state or node.state):
        return sequence, final
    final = [add("Reshape", add("Transpose", s, perm=[1, 0, 2]), integers(0, width)) for s in final]
    if lengths and initial:  # A row of no steps keeps its state, where runtimes give zeros.
        empty = add("Unsqueeze", add("Equal", lengths, node.constant(0, "int32")), integers(1))
        final = [add("Where", empty, *pair) for pair in zip(initial, final, strict=True)]
    return sequence, final
