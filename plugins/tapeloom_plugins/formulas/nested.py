"""The primitive for a graph that expressions do not open, such as an imported branch.

A `nested` has no value of its own, and each `result` takes one from it. Its gradient is another
`nested`, which reads the same operands and then the gradients of some results.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol, Self

from tapeloom_plugins.formulas.expressions import FLOAT, Expression, make


class Nested(Hashable, Protocol):
    """The setting of a `nested`."""

    @property
    def likes(self) -> Sequence[Expression]:
        """Expressions with the shapes and dtypes of its results."""

    def reversed(self, seeded: Sequence[int], wanted: Mapping[int, Expression]) -> Self:
        """Return the graph from the `seeded` results' gradients to the `wanted` operands'."""


def results(setting: Nested, operands: Sequence[Expression]) -> list[Expression]:
    """Return what a nested graph gives for some operands."""
    node = make("nested", operands, (), FLOAT, setting)
    return [make("result", [node], x.shape, x.dtype, at) for at, x in enumerate(setting.likes)]


def backward_nested(
    node: Expression, errors: Mapping[Expression, Expression], varying: set[Expression]
) -> list[tuple[Expression, Expression]]:
    """Return pairs of a varying operand and a part of its gradient, given the results' `errors`."""
    wanted = {at: operand for at, operand in enumerate(node.operands) if operand in varying}
    setting = node.setting.reversed([result.setting for result in errors], wanted)
    found = results(setting, [*node.operands, *errors.values()])
    return list(zip(wanted.values(), found, strict=True))
