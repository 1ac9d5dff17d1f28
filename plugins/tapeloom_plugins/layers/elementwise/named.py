"""The rarer functions of one tensor, which share a layer."""

from typing import Literal

import attrs

import tapeloom as tl


@attrs.frozen
class Elementwise(tl.Layer):
    """NumPy's `function` of each element. `sign` and `rint` have a gradient of 0."""

    function: Literal[
        "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh",
        "sign", "rint",
    ]  # fmt: skip

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind not in ("fiu" if self.function == "sign" else "f"):
            raise tl.UsageError(f"cannot take {x.dtype}. Cast the input to float first.")
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def forward(self, call: tl.Call) -> None:
        call.output[...] = getattr(call.xp, self.function)(call.input)
