"""Comparisons, logic, and choosing by a condition."""

from typing import ClassVar

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.elementwise.broadcasting import Broadcasting, broadcast, promoted


@attrs.frozen
class Predicate(Broadcasting):
    """A boolean result of the array module's `function`."""

    operands: ClassVar[int] = 2

    def output(self, *inputs: tl.Spec) -> tl.Spec:
        if len(inputs) != self.operands:
            raise tl.UsageError(f"expects {self.operands} inputs, but got {len(inputs)}.")
        return tl.Spec(broadcast(*(spec.shape for spec in inputs)), bool)


@attrs.frozen
class Equal(Predicate):
    """Whether a = b."""

    function = "equal"


@attrs.frozen
class Greater(Predicate):
    """Whether a > b."""

    function = "greater"


@attrs.frozen
class GreaterOrEqual(Predicate):
    """Whether a ≥ b."""

    function = "greater_equal"


@attrs.frozen
class Less(Predicate):
    """Whether a < b."""

    function = "less"


@attrs.frozen
class LessOrEqual(Predicate):
    """Whether a ≤ b."""

    function = "less_equal"


@attrs.frozen
class And(Predicate):
    """Whether a and b are both true."""

    function = "logical_and"


@attrs.frozen
class Or(Predicate):
    """Whether a or b is true."""

    function = "logical_or"


@attrs.frozen
class Not(Predicate):
    """Whether x is false."""

    function = "logical_not"
    operands = 1


@attrs.frozen
class IsNaN(Predicate):
    """Whether x is NaN."""

    function = "isnan"
    operands = 1


@attrs.frozen
class Where(Broadcasting):
    """Called on (condition, a, b): a where the condition holds, and b elsewhere."""

    function = "where"
    backward_reads = ("inputs",)

    def output(self, condition: tl.Spec, a: tl.Spec, b: tl.Spec) -> tl.Spec:
        if condition.dtype.kind != "b":
            raise tl.UsageError(f"expects a boolean condition first, but got {condition.dtype}.")
        return tl.Spec(broadcast(condition.shape, a.shape, b.shape), promoted(a, b))

    def forward(self, call: tl.Call) -> None:
        condition, a, b = call.inputs
        call.output[...] = b
        call.xp.copyto(call.output, a, where=condition)

    backward = Broadcasting.backward
    mixed_axes = Broadcasting.mixed_axes
