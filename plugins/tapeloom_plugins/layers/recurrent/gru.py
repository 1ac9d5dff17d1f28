"""The gated recurrent unit (Cho and others, 2014)."""

import attrs

import tapeloom as tl


@attrs.frozen
class GRU(tl.Cell):
    """The gated recurrent unit. With gates r, z, n: h = S(z)·h + (1 - S(z))·A(n).

    With `reset_after`, as in PyTorch, n = x·W_nᵀ + b_in + S(r)·(h·U_nᵀ + b_hn).
    Without, as in the paper, n = x·W_nᵀ + b_in + (S(r)·h)·U_nᵀ + b_hn.
    A is `activation` and S is `gate_activation`.
    """

    activation: tl.Activation | str = "tanh"
    gate_activation: tl.Activation | str = "sigmoid"
    reset_after: bool = True

    gates = 3

    @property
    def additive(self) -> bool:
        return not self.reset_after

    @property
    def recurrent_gates(self) -> int:
        return 3 if self.reset_after else 2

    def step(self, step: tl.Step) -> None:
        xp, sums, hidden = step.xp, step.gates, step.previous[0]
        squash, gate = map(tl.Activation.resolve, (self.activation, self.gate_activation))
        if self.reset_after:
            reset, keep = gate.forward(xp, sums[:2] + step.recurrent[:2])
            remembered = reset * step.recurrent[2]
        else:
            reset, keep = gate.forward(xp, sums[:2])
            remembered = (reset * hidden) @ step.parameters["weight_hh"][2 * self.units :].T
        candidate = squash.forward(xp, sums[2] + remembered)
        step.next[0] = candidate + keep * (hidden - candidate)
