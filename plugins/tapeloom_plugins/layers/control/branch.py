"""The layer that runs one of two bodies."""

import functools
from collections.abc import Sequence

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Node, Passes, sizes
from tapeloom_plugins.layers.control.body import (
    Body,
    Inlining,
    Nesting,
    as_body,
    cache_key,
    float_type,
    merged,
)
from tapeloom_plugins.layers.control.nested import nested_passes


@attrs.frozen
class If(Nesting):
    """Called on (condition, *values): the outputs of `then` or of `otherwise` on those values.

    If the condition is known at binding, its branch takes this node's place. If not, each pass
    runs the branch that it picks, and branches that fit the inputs must give the same shapes.

    Attributes:
        then: The body for a true condition.
        otherwise: The body for a false one.
        at_binding: Whether to bind again for each value of the inputs behind the condition.
    """

    then: Body = attrs.field(converter=as_body, repr=False)
    otherwise: Body = attrs.field(converter=as_body, repr=False)
    at_binding: bool = False

    @functools.cached_property
    def value_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        inside = self.then.deciding() | self.otherwise.deciding()
        return (*[0] * self.at_binding, *(at + 1 for at in inside))

    @functools.cached_property
    def shape_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        read = self.then.read() | self.otherwise.read()
        return tuple(at + 1 for at in range(len(self.then.inputs)) if at not in read)

    @functools.cached_property
    def stochastic(self) -> bool:  # type: ignore[override]
        return self.then.draws_noise() or self.otherwise.draws_noise()

    def outlines(self, node: Node) -> list[list[Node]]:
        return [self._branch(node, taken) for taken in (True, False)]

    def _branch(self, node: Node, taken: bool) -> list[Node]:
        body, label = (self.then, "then") if taken else (self.otherwise, "else")
        parts = Inlining(node)
        return parts.giving(parts.run(body, node.inputs[1:], label))

    def inlined_nodes(
        self, node: Node, inputs: Sequence[tl.Spec], dtype: DTypeLike
    ) -> list[Node] | None:
        if inputs[0].value is not None and inputs[0].size == 1:
            return self._branch(node, bool(inputs[0].value.item()))
        if self.at_binding:  # Whoever only asks for shapes need not give the inputs' values.
            return [attrs.evolve(node, layer=attrs.evolve(self, at_binding=False))]
        return None

    def output(self, condition: tl.Spec, *values: tl.Spec) -> tuple[tl.Spec, ...]:
        if condition.size != 1 or condition.dtype.kind != "b":
            raise tl.UsageError(f"expects one boolean as its condition, but got {condition}.")
        first, second = _outputs(self, cache_key(values))
        pairs = list(zip(first, second, strict=True))
        if condition.value is not None:  # Each binding will take one branch.
            return tuple(merged(*pair) for pair in pairs)
        if any(a.dtype != b.dtype or sizes.differ(a.shape, b.shape) for a, b in pairs):
            one, other = ([f"{s.dtype}{s.shape}" for s in specs] for specs in (first, second))
            raise tl.UsageError(
                f"gives {one} in one branch and {other} in the other. They must agree, since "
                "its condition is known only at run time."
            )
        return first

    def prepare(self, call: tl.Call) -> Passes:
        @functools.cache
        def passes(taken: bool) -> Passes:
            return nested_passes(self.then if taken else self.otherwise, call, first=1)

        return lambda: passes(bool(call.input))[0](), lambda: passes(bool(call.input))[1]()


@functools.lru_cache(64)  # Every step of a loop asks the same.
def _outputs(layer: If, key: tuple[tuple[tl.Spec, bytes | None], ...]) -> list[tuple[tl.Spec, ...]]:
    """Return each branch's outputs. One that does not fit the inputs gets the other's."""
    values, fitting, reasons = [spec for spec, _ in key], [], []
    for body in (layer.then, layer.otherwise):
        try:
            fitting.append(body.output_specs(values, float_type(values)))
        except tl.UsageError as error:
            reasons.append(error)
    if not fitting:
        raise tl.UsageError(f"has no branch that fits its inputs. In the first, {reasons[0]}")
    return [fitting[0], fitting[-1]]
