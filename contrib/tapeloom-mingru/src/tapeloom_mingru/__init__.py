"""The minimal GRU (Feng and others, 2024), whose gates do not depend on the state."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class SigmoidLinear(tl.Activation):
    """sigmoid(x) below 0, and x + 1/2 from there on, so that it is always positive."""

    def forward(self, xp: Any, x: Any) -> Any:
        return xp.where(x < 0, 0.5 + 0.5 * xp.tanh(0.5 * x), x + 0.5)

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        return xp.where(x < 0, y * (1 - y), 1.0)


@attrs.frozen
class MinGRU(tl.Cell):
    """With gates z and n, both linear in x alone: h ← h + sigmoid(z)·(activation(n) - h)."""

    activation: tl.Activation = attrs.field(factory=SigmoidLinear)

    gates = 2
    recurrent_gates = 0
    saved_blocks = 2

    def step(self, step: tl.Step) -> None:
        (share, candidate), hidden = step.saved, step.previous[0]
        share[...] = 1 / (1 + step.xp.exp(-step.gates[0]))
        candidate[...] = self.activation.forward(step.xp, step.gates[1])
        step.next[0] = hidden + share * (candidate - hidden)

    def step_backward(self, step: tl.Step) -> None:
        (share, candidate), hidden, error = step.saved, step.previous[0], step.next_gradient[0]
        slope = self.activation.slope(step.xp, step.gates[1], candidate)
        step.gates_gradient[0] = error * (candidate - hidden) * share * (1 - share)
        step.gates_gradient[1] = error * share * slope
        step.previous_gradient[0] += error * (1 - share)


@tl.hookimpl
def tapeloom_layers() -> dict[str, type]:
    return {"MinGRU": MinGRU}


@tl.hookimpl
def tapeloom_activations() -> dict[str, type]:
    return {"SigmoidLinear": SigmoidLinear}
