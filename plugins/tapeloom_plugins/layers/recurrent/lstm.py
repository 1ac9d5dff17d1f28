"""Long short-term memory (Hochreiter and Schmidhuber, 1997)."""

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

    def step(self, step: tl.Step) -> None:
        xp, sums = step.xp, step.gates
        squash, gate = map(tl.Activation.resolve, (self.activation, self.gate_activation))
        admit, keep = gate.forward(xp, sums[:2])
        candidate, emit = squash.forward(xp, sums[2]), gate.forward(xp, sums[3])
        step.next[1] = cell = keep * step.previous[1] + admit * candidate
        step.next[0] = emit * squash.forward(xp, cell)
