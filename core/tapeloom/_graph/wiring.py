"""Calling a layer on tensors: checking its inputs, and declaring its parameters."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from tapeloom._base.errors import UsageError, suggest
from tapeloom._graph import conditions
from tapeloom._graph.call import Site
from tapeloom._graph.node import Node
from tapeloom._graph.shapes import fold, place
from tapeloom._graph.sizes import free_axes
from tapeloom._graph.tensors import (
    Operand,
    Parameter,
    Scope,
    Shared,
    Tensor,
    current_scope,
    spec_of,
)

Given: TypeAlias = Mapping[str, Operand | Shared]

_LARGEST_FOLD = 4096  # Larger constants are computed when the model is bound, and only then.
_LONG = 2**20


@contextlib.contextmanager
def scope(label: Node, name: str | None, parameters: Given) -> Iterator[None]:
    """Name the calls in the block as parts of a composite layer."""
    current = Scope(label, name, current_scope.get(), _inherited(name) | dict(parameters))
    token = current_scope.set(current)
    try:
        yield
    finally:
        current_scope.reset(token)
    if current.parameters:
        raise UsageError(
            f"{type(label.layer).__name__} has no parameters {list(current.parameters)}."
        )


def connect(
    label: Node, inputs: Sequence[Operand | None], name: str | None, given: Given
) -> Tensor | tuple[Tensor, ...]:
    """Check a layer against its inputs, declare its parameters and return its outputs."""
    site = place(label, [None if x is None else spec_of(x, label) for x in inputs], "float32")
    declared = _declared_parameters(site)
    uses = {role: Shared(parameter) for role, parameter in declared.items()}
    for role, source in (_inherited(name) | dict(given)).items():
        if role not in declared:
            raise UsageError(f"{label} has no parameter {role!r}. {suggest(role, declared)}")
        uses[role] = shared = source if isinstance(source, Shared) else Shared(source)
        spec_of(shared.source, label)
        shape = shared.source.shape[:: -1 if shared.use.transposed else 1]
        if shape != declared[role].shape:
            raise UsageError(
                f"{label} needs a {role} of shape {declared[role].shape}, but got {shape}. "
                "For tied weights, use parameter.share(transposed=True)."
            )
    origin = Scope(label, name, current_scope.get(), uses, tuple(inputs), len(site.outputs))
    specs = site.outputs if uses else fold(site, _LARGEST_FOLD) or site.outputs
    tensors = tuple(Tensor(origin, index, spec) for index, spec in enumerate(specs))
    return tensors[0] if len(tensors) == 1 else tensors


def _declared_parameters(site: Site) -> dict[str, Parameter]:
    """Return a layer's parameters, which must have one shape at all sizes at which it can run."""
    layer = site.node.layer
    with contextlib.suppress(UsageError, TypeError):
        return conditions.cases(lambda: layer.parameters(*site.inputs))[0].result
    # An axis such as that of `x[:, :2]` is fixed but for short inputs, which a binding refuses.
    axes = free_axes(size for spec in site.inputs if spec for size in spec.sizes)
    long = [spec and spec.at({axis: axis + _LONG for axis in axes}) for spec in site.inputs]
    try:
        return conditions.cases(lambda: layer.parameters(*long))[0].result
    except conditions.FreeSizeError as error:
        raise UsageError(
            f"{site.node} cannot size its parameters from an input of shape "
            f"{site.inputs[0].shape}, as they need {' and '.join(sorted(error.axes))} as a plain "
            "number. If that axis is the features, give it a fixed size in the Input. If it is "
            "time, move the channels with swapaxes or axis=."
        ) from None


def _inherited(name: str | None) -> dict[str, Operand | Shared]:
    """Take from the enclosing composite the parameters that were given for the part `name`."""
    outer, prefix = current_scope.get(), f"{name}."
    if outer is None:
        return {}
    keys = [key for key in outer.parameters if key.startswith(prefix)]
    return {key.removeprefix(prefix): outer.parameters.pop(key) for key in keys}
