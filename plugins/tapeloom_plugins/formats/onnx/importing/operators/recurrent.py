"""LSTM, GRU and RNN, on the built-in cells.

The weights keep ONNX's layout, so that they can be written back unchanged. Nodes in front of the
cell cut them into gates and join those in our order.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results
from tapeloom_plugins.formats.onnx.importing.operators.plain import ACTIVATIONS

_GATE_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}  # From iofc and zrh.
_DEFAULT_ACTIVATIONS = {
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
    "GRU": ("Sigmoid", "Tanh"),
    "RNN": ("Tanh",),
}


def recurrent(operator: Operator) -> Results:
    """LSTM, GRU and RNN."""
    time_first = not operator.attribute("layout", 0)

    def swapped(value: str) -> str:
        return operator.add(tl.layers.Transpose((1, 0, 2)), value) if time_first else value

    cell, x = _cell(operator), swapped(str(operator.input(0)))
    initial = []
    for position in range(5, 5 + len(cell.states)) if any(operator.inputs[5:7]) else ():
        state: Any = operator.input(position)
        if state is None:
            state = np.zeros((1, len(cell.directions) * cell.units), operator.dtype(0))
        else:
            state = operator.add(tl.layers.Flatten(), swapped(state))
        if not operator.is_data(position):  # It may have been saved for a batch of one.
            rows = operator.add(
                tl.layers.Concatenate(), operator.add(tl.layers.Shape(0, 1), x), [1]
            )
            state = operator.add(tl.layers.Expand(), state, rows)
        initial.append(state)

    count, roles = 1 + len(cell.states) * cell.return_state, _weights(operator, cell)
    sequence, *final = operator.add(cell, x, operator.input(4), *initial, outputs=count, **roles)
    sizes = (len(cell.directions), cell.units)
    final = [swapped(operator.add(tl.layers.Reshape((0, *sizes)), state)) for state in final]
    if not cell.return_sequences:
        return None, *final
    sequence = operator.add(tl.layers.Reshape((0, 0, *sizes)), sequence)
    if time_first:
        sequence = operator.add(tl.layers.Transpose((1, 2, 0, 3)), sequence)
    return sequence, *final


def _cell(operator: Operator) -> Any:
    direction = operator.attribute("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        operator.refuse(f"direction={direction!r}")
    if operator.type == "LSTM" and operator.attribute("input_forget", 0):
        operator.refuse("input_forget=1")
    if operator.input(7):
        operator.refuse("peephole weights")
    functions = list(_activations(operator))
    each = len(_DEFAULT_ACTIVATIONS[operator.type])
    if functions[:each] != functions[-each:] or len(set(functions[1:each])) > 1:
        operator.refuse("activations that differ between its directions, or its cell and output")
    settings: dict[str, Any] = {"activation": functions[each - 1]}
    if operator.type != "RNN":
        settings["gate_activation"] = functions[0]
    if operator.type == "GRU":
        settings["reset_after"] = bool(operator.attribute("linear_before_reset", 0))
    return getattr(tl.layers, operator.type)(
        operator.attribute("hidden_size") or operator.shape(2)[-1],
        bias=operator.input(3) is not None,
        return_sequences=0 in operator.used,
        return_state=bool(operator.used - {0}),
        bidirectional=direction == "bidirectional",
        reverse=direction == "reverse",
        **settings,
    )


def _activations(operator: Operator) -> Iterator[tl.Activation]:
    """Yield the activations. Each takes the next alpha and beta, if it has a use for them."""
    spelled = {name.lower(): name for name in ACTIVATIONS}
    numbers = {key: iter(operator.attribute(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for given in operator.attribute("activations") or _DEFAULT_ACTIVATIONS[operator.type]:
        if given.lower() not in spelled:
            operator.refuse(f"the activation {given}")
        name, defaults = ACTIVATIONS[spelled.get(given.lower(), "Tanh")]
        settings = [next(numbers[key], default) for key, default in defaults.items()]
        yield getattr(tl.activations, name)(*settings)


def _weights(operator: Operator, cell: tl.Cell) -> dict[str, str]:
    """Return a value for each of the cell's roles."""
    order, values = _GATE_ORDERS[operator.type], {}
    sources = {1: ["weight_ih"], 2: ["weight_hh"], 3: ["bias_ih", "bias_hh"]}
    for position, stems in sources.items():
        if operator.input(position) is None:
            continue
        roles = [stem + suffix for suffix in cell.directions for stem in stems]
        count = len(roles) * len(order)
        shape = (count * cell.units,) if position == 3 else (count * cell.units, -1)
        rows = operator.add(tl.layers.Reshape(shape), operator.input(position))
        gates = operator.add(tl.layers.Split(count, axis=0), rows, outputs=count)
        for index, role in enumerate(roles):
            own = [gates[index * len(order) + gate] for gate in order]
            values[role] = operator.add(tl.layers.Concatenate(0), *own)
    return values
