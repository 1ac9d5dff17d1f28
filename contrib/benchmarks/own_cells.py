"""Four cells that no framework ships, and an LSTM, each written once for all contenders.

A step gets the framework's functions, its own parameters, the input's product and the recurrent
one as lists of gates, and the state. It returns the next state.
"""

import dataclasses
from collections.abc import Callable
from typing import Any


def _lstm(ops: Any, weights: Any, inward: Any, recurrent: Any, state: Any) -> Any:
    admit, keep, candidate, emit = (a + b for a, b in zip(inward, recurrent, strict=True))
    cell = ops.sigmoid(keep) * state[1] + ops.sigmoid(admit) * ops.tanh(candidate)
    return ops.sigmoid(emit) * ops.tanh(cell), cell


def _norm_lstm(ops: Any, weights: Any, inward: Any, recurrent: Any, state: Any) -> Any:
    """Ba, Kiros and Hinton (2016): a norm on each of the two products, and one on the cell."""
    sums = ops.norm(ops.join(inward), weights["input_gain"], weights["shift"])
    sums = sums + ops.norm(ops.join(recurrent), weights["recurrent_gain"], None)
    admit, keep, candidate, emit = ops.split(sums, 4)
    cell = ops.sigmoid(keep) * state[1] + ops.sigmoid(admit) * ops.tanh(candidate)
    squashed = ops.tanh(ops.norm(cell, weights["cell_gain"], weights["cell_shift"]))
    return ops.sigmoid(emit) * squashed, cell


def _lru_factors(ops: Any, weights: Any) -> Any:
    radius, angle = ops.exp(-ops.exp(weights["decay"] - 3)), ops.exp(weights["phase"] - 2)
    return radius * ops.cos(angle), radius * ops.sin(angle), ops.sqrt(1 - radius * radius)


def _lru(ops: Any, weights: Any, inward: Any, recurrent: Any, state: Any) -> Any:
    """Orvieto and others (2023): a complex diagonal recurrence, as real and imaginary parts."""
    (cosine, sine, gain), (real, imaginary) = weights, state
    return (
        cosine * real - sine * imaginary + gain * inward[0],
        sine * real + cosine * imaginary + gain * inward[1],
    )


def _min_gru(ops: Any, weights: Any, inward: Any, recurrent: Any, state: Any) -> Any:
    """Feng and others (2024)."""
    return (state[0] + ops.sigmoid(inward[0]) * (ops.tanh(inward[1]) - state[0]),)


def _slstm(ops: Any, weights: Any, inward: Any, recurrent: Any, state: Any) -> Any:
    """Beck and others (2024): exponential gates, kept in range by a running maximum."""
    admit, keep, candidate, emit = (a + b for a, b in zip(inward, recurrent, strict=True))
    _, cell, normaliser, peak = state
    keep = ops.log_sigmoid(keep) + peak
    peak = ops.maximum(keep, admit)
    admit, keep = ops.exp(admit - peak), ops.exp(keep - peak)
    cell, normaliser = keep * cell + admit * ops.tanh(candidate), keep * normaliser + admit
    return ops.sigmoid(emit) * cell / normaliser, cell, normaliser, peak


@dataclasses.dataclass(frozen=True)
class OwnCell:
    """A step, its numbers of gates and of blocks of state, and its own parameters' blocks.

    `derive` is what the step needs of those parameters. The peers compute it outside their loops,
    and Tapeloom inside its step.
    """

    step: Callable[..., Any]
    gates: int
    states: int
    recurrent: bool = True
    parameters: dict[str, int] = dataclasses.field(default_factory=dict)
    derive: Callable[[Any, Any], Any] = lambda ops, weights: weights


OWN_CELLS = {
    "own-lstm": OwnCell(_lstm, gates=4, states=2),
    "norm-lstm": OwnCell(
        _norm_lstm,
        gates=4,
        states=2,
        parameters={
            "input_gain": 4,
            "recurrent_gain": 4,
            "shift": 4,
            "cell_gain": 1,
            "cell_shift": 1,
        },
    ),
    "lru": OwnCell(
        _lru,
        gates=2,
        states=2,
        recurrent=False,
        parameters={"decay": 1, "phase": 1},
        derive=_lru_factors,
    ),
    "min-gru": OwnCell(_min_gru, gates=2, states=1, recurrent=False),
    "slstm": OwnCell(_slstm, gates=4, states=4),
}
