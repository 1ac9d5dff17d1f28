"""The dot-product layer."""

import math
from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formulas.contracts import has_own_forward


@attrs.frozen
class Dense(tl.Layer):
    """y = activation(x·Wᵀ + b), from (..., in) to (..., units), with W of shape (units, in).

    The activation is element-wise, or `"softmax"` over the units.
    """

    units: tl.Positive[int]
    activation: Literal["softmax"] | tl.Activation | str | None = None
    bias: bool = True
    initializer: tl.Initializer | str = "fan_in_uniform"

    def output(self, x: tl.Spec) -> tl.Spec:
        if not x.ndim or x.dtype.kind != "f":
            raise tl.UsageError(
                f"expects floats of shape (..., features), but got {x.dtype} of shape {x.shape}. "
                "Pass token ids through an Embedding first."
            )
        return x.with_shape(*x.shape[:-1], self.units)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (-1,)

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        weight = tl.Parameter((self.units, x.shape[-1]), self.initializer)
        bias = tl.Parameter((self.units,), tl.initializers.FanInUniform(x.shape[-1]))
        return {"weight": weight, "bias": bias} if self.bias else {"weight": weight}

    def inlined_nodes(
        self, node: Node, inputs: Sequence[tl.Spec], dtype: object
    ) -> list[Node] | None:
        if self.activation != "softmax" or has_own_forward(self):
            return None
        sums, plain = f"{node.name} > sums", attrs.evolve(self, activation=None)
        return [
            Node(sums, plain, node.inputs, (sums,), node.parameters),
            Node(f"{node.name} > softmax", tl.layers.Softmax(), (sums,), node.outputs),
        ]

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"sums": tl.Scratch(site.outputs[0].shape)} if self.activation else {}

    def forward(self, call: tl.Call) -> None:
        xp, weight = call.xp, call.parameters["weight"]
        sums = call.scratch.get("sums", call.output)
        x, rows = _rows(call.input), _rows(sums)
        if xp is np and len(x) == 1:
            xp.matmul(weight, x[0], out=rows[0])
        else:
            xp.matmul(x, weight.T, out=rows)
        if self.bias:
            rows += call.parameters["bias"]
        if isinstance(self.activation, tl.Activation):
            self.activation.apply(xp, sums, call.output)
        elif self.activation == "softmax":  # Only for a subclass. Otherwise it is a node.
            tl.layers.Softmax().forward(attrs.evolve(call, inputs=(sums,)))

    def backward(self, call: tl.Call) -> None:
        xp, gradients, error = call.xp, call.parameter_gradients, call.output_gradient
        if isinstance(self.activation, tl.Activation):
            sums = call.scratch["sums"]
            self.activation.chain(xp, sums, call.output, error, sums)
            error = sums
        elif self.activation == "softmax":
            error = call.output * (error - (error * call.output).sum(-1, keepdims=True))
        if "weight" in gradients:
            xp.matmul(_rows(error).T, _rows(call.input), out=gradients["weight"])
        if "bias" in gradients:
            _rows(error).sum(axis=0, out=gradients["bias"])
        if call.input_gradient is not None:
            xp.matmul(_rows(error), call.parameters["weight"], out=_rows(call.input_gradient))


def _rows(array: tl.Array) -> tl.Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
