"""The minimal GRU (Feng and others, 2024), whose gates do not depend on the state."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class SigmoidLinear(tl.Activation):
    """sigmoid(x) below 0, and x + 1/2 from there on, so that it is always positive."""

    def forward(self, xp: Any, x: Any) -> Any:
        return xp.where(x < 0, 0.5 + 0.5 * xp.tanh(0.5 * x), x + 0.5)


@attrs.frozen
class MinGRU(tl.Cell):
    """With gates z and n, both linear in x alone: h ← h + sigmoid(z)·(activation(n) - h)."""

    activation: tl.Activation = attrs.field(factory=SigmoidLinear)

    gates = 2
    recurrent_gates = 0

    def step(self, step: tl.Step) -> None:
        xp, hidden = step.xp, step.previous[0]
        share = 1 / (1 + xp.exp(-step.gates[0]))
        step.next[0] = hidden + share * (self.activation.forward(xp, step.gates[1]) - hidden)


@tl.hookimpl
def tapeloom_layers() -> dict[str, type]:
    return {"MinGRU": MinGRU}


@tl.hookimpl
def tapeloom_activations() -> dict[str, type]:
    return {"SigmoidLinear": SigmoidLinear}
