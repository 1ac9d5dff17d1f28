"""The simple recurrent cell."""

import attrs

import tapeloom as tl


@attrs.frozen
class RNN(tl.Cell):
    """h = activation(x·W_ihᵀ + b_ih + h·W_hhᵀ + b_hh)."""

    activation: tl.Activation | str = "tanh"

    def step(self, step: tl.Step) -> None:
        step.next[0] = tl.Activation.resolve(self.activation).forward(step.xp, step.gates[0])
