"""Exporters of recurrent cells: as ONNX's own operators where those fit, and else as a Scan."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

import tapeloom as tl
from tapeloom.extend import Graph
from tapeloom_plugins.formats.onnx.exporting.translating import translate
from tapeloom_plugins.formats.onnx.exporting.writing import Export, exporters, tensor_type
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.tracing import trace_step, with_recurrent_product

# For each of ONNX's gates, ours: it has i, o, f, g for i, f, g, o, and z, r, n for r, z, n.
_GATE_ORDERS = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
# Runtimes disagree on how the settings of other activations are listed.
_ACTIVATIONS = {"ReLU": "Relu", "Tanh": "Tanh", "Sigmoid": "Sigmoid"}


def traced_cell(node: Export) -> list[str]:
    """Export any cell as a Scan over its traced step."""
    check_usual_driver(node.layer)
    return _cell("", node)


def check_usual_driver(cell: tl.Cell) -> None:
    """Refuse a cell that is more than its step."""
    if cell.driver != tl.Cell.driver or type(cell).prepare is not tl.Cell.prepare:
        raise tl.UsageError(
            "runs its own loop over time, which tracing its step does not show. A plugin can give "
            "an exporter through the hook tapeloom_onnx_exporters."
        )


def adapted_thresholds(graph: Graph) -> set[str]:
    """Return the names of the cells' thresholds, which only a backward pass reads."""
    return {
        node.parameters["vanishing_threshold" + suffix].name
        for node in graph.nodes
        if isinstance(node.layer, tl.Cell) and node.layer.adaptive_depth
        for suffix in node.layer.directions
    }


def has_resets(node: Export) -> bool:
    """Whether a node is a cell with resets, which only a Scan over its step can obey."""
    return isinstance(node.layer, tl.Cell) and _given(node).resets is not None


def _given(node: Export) -> Any:
    """Return the names of a cell's inputs by role."""
    return node.layer.by_role([name or None for name in node.inputs])


def _cell(name: str, node: Export) -> list[str]:
    cell, given = node.layer, _given(node)
    initial = list(node.state.values()) or list(given.initial_state)
    lengths = node.cast(1, "int32") if len(node.inputs) > 1 and node.inputs[1] else ""
    x = node.add("Transpose", node.input, perm=[1, 0, 2])
    if activations := _activations(name, cell):
        sequence, final = _operator(name, node, x, lengths, initial, activations)
    else:
        sequence, final = _scans(node, x, lengths, initial)
    node.next_state.update(zip(node.state, final, strict=False))
    return [sequence if cell.return_sequences else final[0], *final[: len(node.outputs) - 1]]


def _activations(name: str, cell: Any) -> list[str] | None:
    if name not in _GATE_ORDERS:
        return None
    gates = [] if name == "RNN" else [cell.gate_activation]
    functions = [*gates, *[cell.activation] * len(cell.states)]
    known = {getattr(tl.activations, ours): theirs for ours, theirs in _ACTIVATIONS.items()}
    if any(type(function) not in known for function in functions):
        return None
    return [known[type(function)] for function in functions] * len(cell.directions)


def _operator(
    name: str, node: Export, x: str, lengths: str, initial: Sequence[str], activations: list[str]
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
        activations=activations,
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


def _scans(node: Export, x: str, lengths: str, initial: Sequence[str]) -> tuple[str, list[str]]:
    add, integers, cell = node.add, node.integers, node.layer
    features = node.specs[0].shape[2]
    traced = Formula(trace_step(cell, node.specs[0], node.dtype, branching=True).outputs)
    formula = with_recurrent_product(cell, traced, features)
    sequences = {"input": x} if "input" in formula.leaves else {}
    if lengths:
        time = add("Gather", add("Shape", x), node.constant(0, "int64"))
        steps = add("Range", node.constant(0, "int64"), time, node.constant(1, "int64"))
        steps = add("Unsqueeze", steps, integers(1, 2))
        sequences["live"] = add("Less", steps, add("Unsqueeze", node.cast(1, "int64"), integers(1)))
    results = []
    for index, (suffix, backward) in enumerate(cell.directions.items()):
        edges = index * cell.units, (index + 1) * cell.units, 1
        state = [add("Slice", block, *map(integers, edges)) for block in initial]
        if not state:
            shape = add("Concat", add("Shape", x, start=1, end=2), integers(cell.units), axis=0)
            state = [add("Expand", 0, shape)] * len(cell.states)
        weights = {role: node.parameters[role + suffix] for role in cell.step_parameters(features)}
        scanned = {"gates": _input_product(node, x, weights), **sequences}
        restart: list[str] = []
        if has_resets(node):
            scanned["resets"] = _resets(node, sequences.get("live"), backward=backward)
            restart = [add("Slice", b, *map(integers, edges)) for b in _given(node).initial_state]
            restart = restart or [node.constant(0, node.dtype)] * len(state)
        results.append(
            node.add_many(
                "Scan",
                len(state) + 1,
                *state,
                *scanned.values(),
                body=_body(node, formula, weights, list(scanned), restart),
                num_scan_inputs=len(scanned),
                scan_input_directions=[int(backward)] * len(scanned),
                scan_output_directions=[int(backward)],
            )
        )
    *final, sequence = (add("Concat", *parts, axis=-1) for parts in zip(*results, strict=True))
    return add("Transpose", sequence, perm=[1, 0, 2]), final


def _resets(node: Export, live: str | None, *, backward: bool) -> str:
    """Return the steps before which a direction's state is reset, as (time, batch, 1)."""
    add, integers = node.add, node.integers
    flags = add("Transpose", node.cast(len(node.inputs) - 1, "bool"), perm=[1, 0])
    flags = add("Unsqueeze", flags, integers(2))
    flags = add("And", flags, live) if live else flags
    if not backward:
        return flags
    # Each step takes the next one's flag. The last is where this direction starts anyway.
    first = add("Slice", flags, integers(0), integers(1), integers(0))
    later = add("Slice", flags, integers(1), integers(np.iinfo(np.int64).max), integers(0))
    return add("Concat", later, add("Xor", first, first), axis=0)


def _input_product(node: Export, x: str, weights: dict[str, str]) -> str:
    """Return x·W_ihᵀ + b_ih for all steps at once, as (time, gates, batch, units)."""
    add, cell = node.add, node.layer
    sums = add("MatMul", x, add("Transpose", weights["weight_ih"]))
    sums = add("Add", sums, weights["bias_ih"]) if "bias_ih" in weights else sums
    blocks = add("Reshape", sums, node.integers(0, 0, cell.gates, cell.units))
    return add("Transpose", blocks, perm=[0, 2, 1, 3])


def _body(
    node: Export,
    formula: Formula,
    weights: dict[str, str],
    scanned: list[str],
    restart: list[str],
) -> Any:
    """Return the graph of one step, from the state and what is `scanned` to (state, output).

    `restart` is the state after a reset, if the cell has resets.
    """
    step, draft = node.inside()
    previous = [draft.fresh(f"{node.name}/{block}") for block in node.layer.states]
    given = {name: draft.fresh(f"{node.name}/{name}") for name in scanned}
    blocks = previous
    if resets := given.get("resets"):
        blocks = [step.add("Where", resets, *pair) for pair in zip(restart, previous, strict=True)]
    blocks = [step.add("Unsqueeze", block, step.integers(0)) for block in blocks]
    moving = given | {"previous": step.add("Concat", *blocks, axis=0)}
    fixed = {f"parameter {role}": name for role, name in weights.items()}
    state = list(translate(node, formula.outputs, fixed, (step, moving)).values())
    if live := given.get("live"):
        outputs = [step.add("Where", live, *pair) for pair in zip(state, previous, strict=True)]
        outputs.append(step.add("Where", live, state[0], 0))
    else:
        outputs = [step.add("Identity", value) for value in (*state, state[0])]

    def declared(value: str, dtype: Any = node.dtype) -> Any:
        return helper.make_tensor_value_info(value, tensor_type(dtype), None)

    inputs = [
        declared(v, bool if v in (live, resets) else node.dtype)
        for v in (*previous, *given.values())
    ]
    return helper.make_graph(draft.nodes, f"{node.name}/step", inputs, list(map(declared, outputs)))


EXPORTERS = exporters(
    {name: functools.partial(_cell, name) for name in _GATE_ORDERS}
    | dict.fromkeys(("RecurCell", "RecurClockwork"), traced_cell)
)
