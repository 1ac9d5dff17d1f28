"""One time step of each cell in plain operators, from (x, state, weights) to the next state."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tapeloom_plugins.formats.onnx.exporting.writing import Export, tensor_type
from tapeloom_plugins.formats.recur.fields import padded

_Weights: TypeAlias = dict[str, str]


def _product(node: Export, value: str, weights: _Weights, side: str) -> str:
    bias = weights.get(f"bias_{side}", "")
    return node.add("Gemm", value, weights[f"weight_{side}"], bias, transB=1)


def _sums(node: Export, x: str, hidden: str, weights: _Weights) -> str:
    return node.add("Add", _product(node, x, weights, "ih"), _product(node, hidden, weights, "hh"))


def _gates(node: Export, sums: str) -> list[str]:
    return node.add_many("Split", node.layer.gates, sums, axis=1, num_outputs=node.layer.gates)


def _rnn(node: Export, x: str, state: list[str], weights: _Weights) -> list[str]:
    return [node.activate(node.layer.activation, _sums(node, x, state[0], weights))]


def _lstm(node: Export, x: str, state: list[str], weights: _Weights) -> list[str]:
    add, squash, gate = node.add, node.layer.activation, node.layer.gate_activation
    sums = _gates(node, _sums(node, x, state[0], weights))
    admit, keep, candidate, emit = map(node.activate, (gate, gate, squash, gate), sums)
    cell = add("Add", add("Mul", keep, state[1]), add("Mul", admit, candidate))
    return [add("Mul", emit, node.activate(squash, cell)), cell]


def _gru(node: Export, x: str, state: list[str], weights: _Weights) -> list[str]:
    add, cell, (hidden,) = node.add, node.layer, state
    inward = _gates(node, _product(node, x, weights, "ih"))
    recurrent = _gates(node, _product(node, hidden, weights, "hh"))
    reset, keep = (
        node.activate(cell.gate_activation, add("Add", inward[at], recurrent[at])) for at in (0, 1)
    )
    if cell.reset_after:
        remembered = add("Mul", reset, recurrent[2])
    else:
        remembered = _gates(node, _product(node, add("Mul", reset, hidden), weights, "hh"))[2]
    candidate = node.activate(cell.activation, add("Add", inward[2], remembered))
    return [add("Add", candidate, add("Mul", keep, add("Sub", hidden, candidate)))]


def _recur(node: Export, x: str, state: list[str], weights: _Weights) -> list[str]:
    add, cell, (hidden, *clock) = node.add, node.layer, state
    live = cell.units - cell.spare_units
    total = add("Add", add("Add", _row_sums(node, x), _row_sums(node, hidden)), float(cell.bias))
    limit = cell.input_limit * padded(cell.bias + live + node.specs[0].shape[2])
    sums = add("Mul", _sums(node, x, hidden, weights), _soft_clip(node, total, limit))
    if clock:
        resting, clock[0] = _clockwork(node, clock[0], padded(cell.bias + live))
        sums = add("Where", resting, hidden, sums)
    hidden = node.activate(cell.activation, add("Sub", sums, cell.penalty))
    if cell.hidden_limit:
        limit = cell.hidden_limit * padded(cell.bias + live)
        hidden = add("Mul", hidden, _soft_clip(node, _row_sums(node, hidden), limit))
    if cell.spare_units:
        hidden = add("Where", node.constant(np.arange(cell.units) < live, bool), hidden, 0)
    return [hidden, *clock]


def _clockwork(node: Export, clock: str, size: int) -> tuple[str, str]:
    """Return which units rest at this time, and the next time."""
    add, integers, cell = node.add, node.integers, node.layer
    time = add("Cast", add("Gather", clock, integers(0), axis=1), to=tensor_type("int64"))
    due = add("Equal", add("Mod", time, integers(*2 ** np.arange(cell.cycles))), integers(0))
    due = add("And", due, add("Greater", time, integers(0)))
    bands = _row_sums(node, add("Cast", due, to=tensor_type("int64")))
    computed = [padded(count * size // cell.cycles) for count in range(cell.cycles + 1)]
    places = integers(*(np.arange(cell.units) + cell.bias) % size)
    resting = add("GreaterOrEqual", places, add("Gather", integers(*computed), bands))
    following = add("Add", add("Mod", time, integers(2 ** (cell.cycles - 1))), integers(1))
    following = add("Cast", following, to=tensor_type(node.dtype))
    return resting, add("Expand", following, integers(1, cell.units))


def _row_sums(node: Export, value: str) -> str:
    return node.add("ReduceSum", value, node.integers(1))


def _soft_clip(node: Export, total: str, limit: float) -> str:
    add = node.add
    inverse = add("Div", limit, add("Max", total, limit))
    square = add("Mul", inverse, inverse)
    divisor = add("Add", 0.01, add("Mul", square, add("Add", 0.99, square)))
    return add("Div", add("Mul", add("Mul", 2, inverse), square), divisor)  # 1 up to the limit.


STEPS: dict[str, Callable[[Export, str, list[str], _Weights], list[str]]] = {
    "RNN": _rnn,
    "LSTM": _lstm,
    "GRU": _gru,
    "RecurCell": _recur,
    "RecurClockwork": _recur,
}
