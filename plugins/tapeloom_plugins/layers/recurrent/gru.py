"""The gated recurrent unit (Cho and others, 2014)."""

from typing import Any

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
    saved_blocks = 3

    @property
    def additive(self) -> bool:
        return not self.reset_after

    @property
    def recurrent_gates(self) -> int:
        return 3 if self.reset_after else 2

    @property
    def _functions(self) -> tuple[Any, Any]:
        return self.activation, self.gate_activation  # Names were resolved at construction.

    def step(self, step: tl.Step) -> None:
        xp, sums, (squash, gate) = step.xp, step.gates, self._functions
        (reset, keep, candidate), hidden = step.saved, step.previous[0]
        if self.reset_after:
            sums[:2] += step.recurrent[:2]
        step.saved[:2] = gate.forward(xp, sums[:2])
        if self.reset_after:
            sums[2] += reset * step.recurrent[2]
        else:
            sums[2] += (reset * hidden) @ step.parameters["weight_hh"][2 * self.units :].T
        candidate[...] = squash.forward(xp, sums[2])
        xp.add(candidate, keep * (hidden - candidate), out=step.next[0])

    def step_backward(self, step: tl.Step) -> None:
        xp, sums, (squash, gate) = step.xp, step.gates, self._functions
        (reset, keep, candidate), hidden = step.saved, step.previous[0]
        error, gradient, direct = (
            step.next_gradient[0],
            step.gates_gradient,
            step.previous_gradient[0],
        )
        xp.multiply(error, keep, out=direct)
        xp.multiply(error, hidden - candidate, out=gradient[1])
        xp.multiply(error - direct, squash.slope(xp, sums[2], candidate), out=gradient[2])
        if self.reset_after:
            xp.multiply(gradient[2], step.recurrent[2], out=gradient[0])
        else:
            through = gradient[2] @ step.parameters["weight_hh"][2 * self.units :]
            xp.multiply(through, hidden, out=gradient[0])
            direct += through * reset
            if "weight_hh" in step.parameter_gradients:
                step.parameter_gradients["weight_hh"][2 * self.units :] += gradient[2].T @ (
                    reset * hidden
                )
        gradient[:2] *= gate.slope(xp, sums[:2], step.saved[:2])
        if self.reset_after:
            step.recurrent_gradient[:2] = gradient[:2]
            xp.multiply(gradient[2], reset, out=step.recurrent_gradient[2])
