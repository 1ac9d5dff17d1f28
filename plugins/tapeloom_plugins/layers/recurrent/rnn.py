"""The simple recurrent cell."""

import attrs

import tapeloom as tl


@attrs.frozen
class RNN(tl.Cell):
    """h = activation(x·W_ihᵀ + b_ih + h·W_hhᵀ + b_hh)."""

    activation: tl.Activation | str = "tanh"

    def step(self, step: tl.Step) -> None:
        step.next[0] = tl.Activation.resolve(self.activation).forward(step.xp, step.gates[0])

    def step_backward(self, step: tl.Step) -> None:
        slope = tl.Activation.resolve(self.activation).slope(step.xp, step.gates[0], step.next[0])
        step.xp.multiply(step.next_gradient[0], slope, out=step.gates_gradient[0])
