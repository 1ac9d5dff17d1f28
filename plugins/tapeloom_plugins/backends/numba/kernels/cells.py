"""The built-in cells as formulas. `sweeps` describes the state and the record.

A forward formula records the factor by which each gradient follows from the state's, so going
back is only multiplication, whatever the activations are.
"""

import collections
from collections.abc import Callable
from typing import Any

import attrs

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.kernels.base import activate


@attrs.frozen(kw_only=True)
class Stage:
    """Part of a step: one recurrent product, and the element-wise formula that follows it.

    The product multiplies the state's `source_block` by the weights of `gates`.
    """

    gates: range
    source_block: int
    forward: Callable[..., None]
    backward: Callable[..., None]

    def forward_code(self, functions: tuple[tl.Activation, ...], recording: bool) -> int:
        """Compile the forward formula."""
        return compiled(_recorded, self.forward, functions, recording)


def _recorded(
    formula: Any, functions: Any, recording: bool, inputs: Row, state: Row, record: Row, output: Row
) -> None:
    formula(
        *functions, inputs, state, record if recording else collections.defaultdict(float), output
    )


@attrs.frozen(kw_only=True)
class WeightGradient:
    """Where a record holds the two factors of the recurrent weights' gradient, for some gates.

    Attributes:
        gates: The gates, which are neighbours.
        error_block: The first of the blocks, one a gate, with the gradient of their product.
        source_block: The block with the state that the weights multiplied.
    """

    gates: range
    error_block: int
    source_block: int


@attrs.frozen(kw_only=True)
class CellStep:
    """One time step of a cell, described for the compiled loops. A block is `units` floats.

    Attributes:
        stages: In forward order.
        record_blocks: How many blocks each step records for the backward pass.
        weight_gradients: Where those records give the gradient of the recurrent weights.
    """

    stages: tuple[Stage, ...]
    record_blocks: int
    weight_gradients: tuple[WeightGradient, ...]

    @property
    def summed_blocks(self) -> int:
        """How many of a record's first blocks add up to the biases' gradients."""
        return max(part.error_block + len(part.gates) for part in self.weight_gradients)


def _rnn(squash: Any, inputs: Row, state: Row, record: Row, output: Row) -> None:
    hidden, record[0] = activate(squash, inputs[0] + state[1])
    record[1] = state[0]
    state[0] = output[0] = hidden


def _rnn_backward(state: Row, record: Row, error: Row) -> None:
    state[1] = record[0] = (state[0] + error[0]) * record[0]
    state[0] = 0


def _lstm(squash: Any, gate: Any, inputs: Row, state: Row, record: Row, output: Row) -> None:
    earlier = state[1]
    admit, admit_slope = activate(gate, inputs[0] + state[2])
    keep, keep_slope = activate(gate, inputs[1] + state[3])
    candidate, candidate_slope = activate(squash, inputs[2] + state[4])
    emit, emit_slope = activate(gate, inputs[3] + state[5])
    state[1] = cell = keep * earlier + admit * candidate
    record[0], record[1], record[2] = (
        candidate * admit_slope,
        earlier * keep_slope,
        admit * candidate_slope,
    )
    squashed, squashed_slope = activate(squash, cell)
    record[3], record[4], record[5], record[6] = (
        squashed * emit_slope,
        emit * squashed_slope,
        keep,
        state[0],
    )
    state[0] = output[0] = emit * squashed


def _lstm_backward(state: Row, record: Row, error: Row) -> None:
    hidden = state[0] + error[0]
    cell = state[1] + hidden * record[4]
    for gate, source in enumerate((cell, cell, cell, hidden)):
        state[2 + gate] = record[gate] = source * record[gate]
    state[0], state[1] = 0, cell * record[5]


def _gru(squash: Any, gate: Any, inputs: Row, state: Row, record: Row, output: Row) -> None:
    earlier, recurrent = state[0], state[3]
    reset, reset_slope = activate(gate, inputs[0] + state[1])
    keep, keep_slope = activate(gate, inputs[1] + state[2])
    candidate, candidate_slope = activate(squash, inputs[2] + reset * recurrent)
    through, change = (1 - keep) * candidate_slope, earlier - candidate
    record[0], record[1], record[2] = (
        through * recurrent * reset_slope,
        change * keep_slope,
        through,
    )
    record[3], record[4], record[5] = through * reset, keep, earlier
    state[0] = output[0] = candidate + keep * change


def _gru_backward(state: Row, record: Row, error: Row) -> None:
    hidden = state[0] + error[0]
    for product, block in ((1, 0), (2, 1), (3, 3)):
        state[product] = record[block] = hidden * record[block]
    record[2] *= hidden
    state[0] = hidden * record[4]


def _gru_gates(squash: Any, gate: Any, inputs: Row, state: Row, record: Row, output: Row) -> None:
    """The first stage when the reset comes first: it leaves z and r·h in the state."""
    earlier = state[0]
    reset, reset_slope = activate(gate, inputs[0] + state[1])
    state[2], record[1] = activate(gate, inputs[1] + state[2])
    record[0], record[3], record[5] = earlier * reset_slope, reset, earlier
    state[4] = record[6] = reset * earlier


def _gru_candidate(
    squash: Any, gate: Any, inputs: Row, state: Row, record: Row, output: Row
) -> None:
    candidate, candidate_slope = activate(squash, inputs[2] + state[3])
    keep, change = state[2], state[0] - candidate
    record[1], record[2], record[4] = record[1] * change, (1 - keep) * candidate_slope, keep
    state[0] = output[0] = candidate + keep * change


def _gru_candidate_backward(state: Row, record: Row, error: Row) -> None:
    hidden = state[0] + error[0]
    for gate in (1, 2):
        state[1 + gate] = record[gate] = hidden * record[gate]
    state[0] = hidden * record[4]


def _gru_gates_backward(state: Row, record: Row, error: Row) -> None:
    through = state[4]
    state[1] = record[0] = through * record[0]
    state[0] += through * record[3]


RNN = CellStep(
    stages=(Stage(gates=range(1), source_block=0, forward=_rnn, backward=_rnn_backward),),
    record_blocks=2,
    weight_gradients=(WeightGradient(gates=range(1), error_block=0, source_block=1),),
)
LSTM = CellStep(
    stages=(Stage(gates=range(4), source_block=0, forward=_lstm, backward=_lstm_backward),),
    record_blocks=7,
    weight_gradients=(WeightGradient(gates=range(4), error_block=0, source_block=6),),
)
GRU = CellStep(
    stages=(Stage(gates=range(3), source_block=0, forward=_gru, backward=_gru_backward),),
    record_blocks=6,
    weight_gradients=(
        WeightGradient(gates=range(2), error_block=0, source_block=5),
        WeightGradient(gates=range(2, 3), error_block=3, source_block=5),
    ),
)
GRU_RESET_FIRST = CellStep(
    stages=(
        Stage(gates=range(2), source_block=0, forward=_gru_gates, backward=_gru_gates_backward),
        Stage(
            gates=range(2, 3),
            source_block=4,
            forward=_gru_candidate,
            backward=_gru_candidate_backward,
        ),
    ),
    record_blocks=7,
    weight_gradients=(
        WeightGradient(gates=range(2), error_block=0, source_block=5),
        WeightGradient(gates=range(2, 3), error_block=2, source_block=6),
    ),
)
