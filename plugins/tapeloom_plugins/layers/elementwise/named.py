"""The rarer element-wise functions, which share a layer."""

from typing import Literal

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.elementwise.broadcasting import Broadcasting, broadcast, promoted

_OPERANDS = {
    **dict.fromkeys(("arctan2", "logaddexp", "floor_divide", "not_equal", "logical_xor"), 2),
    "clip": 3,
}
_ON_INTEGERS = ("sign", "floor_divide", "clip")
_PREDICATES = ("not_equal", "logical_xor")


@attrs.frozen
class Elementwise(Broadcasting):
    """NumPy's or SciPy's `function` of its inputs. `"stop"` is the input, with a slope of 0."""

    function: Literal[  # type: ignore[misc]
        "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh",
        "sign", "rint", "gammaln", "stop",
        "arctan2", "logaddexp", "floor_divide", "not_equal", "logical_xor", "clip",
    ]  # fmt: skip

    def output(self, *inputs: tl.Spec) -> tl.Spec:
        if len(inputs) != (count := _OPERANDS.get(self.function, 1)):
            raise tl.UsageError(
                f"expects {count} inputs for {self.function}, but got {len(inputs)}."
            )
        shape, dtype = broadcast(*(spec.shape for spec in inputs)), promoted(*inputs)
        if self.function in _PREDICATES:
            return tl.Spec(shape, bool)
        if dtype.kind not in ("fiu" if self.function in _ON_INTEGERS else "f"):
            raise tl.UsageError(f"cannot take {dtype}. Cast the input to float first.")
        return tl.Spec(shape, dtype)
