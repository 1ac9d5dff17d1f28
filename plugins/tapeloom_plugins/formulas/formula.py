"""The result of tracing: named expressions, and the gradients that are needed of them."""

import functools
from collections.abc import Hashable, Mapping

import attrs

from tapeloom_plugins.formulas.expressions import Expression, in_order


def _items(outputs: Mapping[str, Expression]) -> Hashable:
    return tuple(outputs.items())


@attrs.frozen
class Formula:
    """What some code computes. Two formulas are equal exactly if they compute the same.

    Attributes:
        outputs: Expressions by name. Their leaves are named after the arrays that they stand for.
        differentiated: The names of the outputs that are given a gradient.
        wanted: The names of the leaves that need one.
        finite: Whether all its slopes are known to be finite.
    """

    outputs: Mapping[str, Expression] = attrs.field(eq=_items)
    differentiated: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()
    finite: bool = False

    @functools.cached_property
    def leaves(self) -> dict[str, Expression]:
        """The leaves that the outputs depend on, by name."""
        return {n.setting: n for n in in_order(self.outputs.values()) if n.operation == "leaf"}


def gradient_name(name: str) -> str:
    """Return the name of the array that holds the gradient of the array `name`."""
    return f"gradient of {name}"
