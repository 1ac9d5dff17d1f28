"""Long short-term memory (Hochreiter and Schmidhuber, 1997)."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class LSTM(tl.Cell):
    """Long short-term memory. With gates i, f, g, o: c = S(f)·c + S(i)·A(g), h = S(o)·A(c).

    A is `activation` and S is `gate_activation`.
    """

    activation: tl.Activation | str = "tanh"
    gate_activation: tl.Activation | str = "sigmoid"

    gates = 4
    states = ("hidden", "cell")
    saved_blocks = 5

    @property
    def _functions(self) -> tuple[Any, Any]:
        return self.activation, self.gate_activation  # Names were resolved at construction.

    def step(self, step: tl.Step) -> None:
        xp, sums, (squash, gate) = step.xp, step.gates, self._functions
        (admit, keep, candidate, emit, squashed), (hidden, cell) = step.saved, step.next
        step.saved[:2] = gate.forward(xp, sums[:2])
        candidate[...] = squash.forward(xp, sums[2])
        emit[...] = gate.forward(xp, sums[3])
        xp.multiply(keep, step.previous[1], out=cell)
        cell += admit * candidate
        squashed[...] = squash.forward(xp, cell)
        xp.multiply(emit, squashed, out=hidden)

    def step_backward(self, step: tl.Step) -> None:
        xp, sums, (squash, gate) = step.xp, step.gates, self._functions
        (admit, keep, candidate, emit, squashed), gradient = step.saved, step.gates_gradient
        hidden_gradient, cell_gradient = step.next_gradient
        cell_gradient += hidden_gradient * emit * squash.slope(xp, step.next[1], squashed)
        xp.multiply(cell_gradient, candidate, out=gradient[0])
        xp.multiply(cell_gradient, step.previous[1], out=gradient[1])
        gradient[:2] *= gate.slope(xp, sums[:2], step.saved[:2])
        xp.multiply(cell_gradient * admit, squash.slope(xp, sums[2], candidate), out=gradient[2])
        xp.multiply(hidden_gradient * squashed, gate.slope(xp, sums[3], emit), out=gradient[3])
        xp.multiply(cell_gradient, keep, out=step.previous_gradient[1])
