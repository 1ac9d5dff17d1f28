"""A node: one layer, with the names of the values that it reads and writes."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Literal

import attrs

from tapeloom._base.pickling import Picklable

if TYPE_CHECKING:  # A node holds a layer, whose methods are handed nodes.
    from tapeloom._graph.layer import Layer


@attrs.frozen
class Use(Picklable):
    """A node's reference to a parameter, or to a computed value that stands in for one.

    Attributes:
        name: The parameter or value.
        transposed: Whether the node sees it transposed.
        gradient_scale: A factor on the gradient that this node gives it.
    """

    name: str
    transposed: bool = False
    gradient_scale: float | Literal["1/sqrt(uses)"] = 1.0


@attrs.frozen
class Node(Picklable):
    """A layer with the names of the values that it reads and writes."""

    name: str
    layer: "Layer"
    inputs: tuple[str | None, ...]
    outputs: tuple[str, ...]
    parameters: Mapping[str, Use] = attrs.Factory(dict)

    def __str__(self) -> str:
        return f"{self.name} ({type(self.layer).__name__})"

    def reads(self, *, without: Collection[int] = ()) -> list[str]:
        """Return the names of the parameters and inputs, less the inputs at some positions."""
        inputs = [name for at, name in enumerate(self.inputs) if name and at not in without]
        return inputs + [use.name for use in self.parameters.values()]

    def state_key(self, role: str) -> str:
        """Return the name of a block of carried state. A role "/key" is shared, under that key."""
        return role[1:] if role.startswith("/") else f"{self.name}.{role}"

    def differentiable_reads(self) -> set[str]:
        """Return the names of the values that a gradient can pass on to."""
        layer = self.layer
        closed = (*layer.constant_inputs, *layer.value_inputs, *layer.shape_inputs)
        return set(self.reads(without=closed))
