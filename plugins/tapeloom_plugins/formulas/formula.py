"""The result of tracing: named expressions, and the gradients that are needed of them."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import attrs

from tapeloom_plugins.formulas.expressions import (
    Expression,
    in_order,
)


@attrs.frozen
class Formula:
    """What some code computes.

    Attributes:
        outputs: Expressions by name. Their leaves are named after the arrays that they stand for.
        differentiated: The names of the outputs that are given a gradient.
        wanted: The names of the leaves that need one.
    """

    outputs: Mapping[str, Expression]
    differentiated: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()

    @functools.cached_property
    def leaves(self) -> dict[str, Expression]:
        """The leaves that the outputs depend on, by name."""
        return {n.setting: n for n in in_order(self.outputs.values()) if n.operation == "leaf"}

    @property
    def key(self) -> Hashable:
        """A value that is equal for two formulas exactly if they compute the same."""
        return tuple(self.outputs.items()), self.differentiated, self.wanted

    @classmethod
    def from_key(cls, key: Any) -> "Formula":
        """Undo `key`."""
        outputs, differentiated, wanted = key
        return cls(dict(outputs), differentiated, wanted)


def gradient_name(name: str) -> str:
    """Return the name of the array that holds the gradient of the array `name`."""
    return f"gradient of {name}"
