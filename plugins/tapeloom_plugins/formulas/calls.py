"""A layer's call as a formula sees it: the names of its arrays, and stand-ins for them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas.arranging import xp
from tapeloom_plugins.formulas.expressions import (
    Draw,
    kind_of,
    leaf,
    make,
)
from tapeloom_plugins.formulas.formula import gradient_name
from tapeloom_plugins.formulas.stand_ins import (
    StandIn,
    deliver,
    refuse,
)


def read_only(name: str, shape: tl.Shape, dtype: Any = float) -> Any:
    """Return a stand-in for the leaf `name`, which the author's code may not change."""
    return StandIn(leaf(name, shape, kind_of(dtype)), read_only=f"its {name}")


class _Generator:
    """The `call.random` of traced code. It records each draw, to be made anew in each pass."""

    def __init__(self) -> None:
        self._order = itertools.count()

    def _draw(self, method: str, *arguments: Any, out: Any = None, **options: Any) -> StandIn:
        if any(isinstance(given, StandIn) for given in (*arguments, *options.values())):
            refuse("a draw's settings must be plain numbers. Scale and shift a standard draw")
        if out is not None and not arguments:
            options["size"] = out.shape
        sample = np.asarray(getattr(np.random.default_rng(0), method)(*arguments, **options))
        draw = Draw(next(self._order), method, arguments, tuple(options.items()))
        return deliver(make("random", (), sample.shape, kind_of(sample.dtype), draw), out)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        shape = np.broadcast_shapes(np.shape(loc), np.shape(scale)) if size is None else size
        return loc + scale * self._draw("standard_normal", shape)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        shape = np.broadcast_shapes(np.shape(low), np.shape(high)) if size is None else size
        return low + (high - low) * self._draw("random", shape)

    def __getattr__(self, method: str) -> Callable[..., StandIn]:
        return functools.partial(self._draw, method)


class _Call(tl.Call):
    """A call whose arrays are stand-ins."""

    @functools.cached_property
    def random(self) -> Any:
        return _Generator()

    def sum_across_ranks(self, array: tl.Array) -> None:
        refuse("a sum across ranks cannot be traced")


def stand_in_call(layer: tl.Layer, site: tl.Site) -> Any:
    """Return a call for this site, whose leaves are named as in `arrays_of`."""

    def stand_in(at: int, spec: tl.Spec) -> Any:
        is_known = at in layer.value_inputs
        return spec.value if is_known else read_only(f"input {at}", spec.shape, spec.dtype)

    inputs = [None if spec is None else stand_in(at, spec) for at, spec in enumerate(site.inputs)]
    declared = layer.parameters(*site.inputs) if site.updating else {}
    return _Call(
        xp,
        site,
        tuple(inputs),
        tuple(xp.empty(spec.shape, spec.dtype) for spec in site.outputs),
        {
            role: read_only(f"parameter {role}", spec.shape)
            for role, spec in site.parameters.items()
        },
        {
            name: xp.empty(request.shape, request.dtype or site.outputs[0].dtype)
            for name, request in layer.scratch(site).items()
        },
        {role: read_only(f"state {role}", spec.shape) for role, spec in site.state.items()},
        {role: xp.empty(spec.shape) for role, spec in site.state.items()},
        {role: xp.empty(each.shape) for role, each in declared.items() if each.statistic},
        input_gradients=(None,) * len(inputs),
    )


def arrays_of(call: tl.Call) -> dict[str, tl.Array]:
    """Return a call's arrays and gradients under the names that its formula uses."""
    named: dict[str, Any] = {
        **{f"input {at}": array for at, array in enumerate(call.inputs)},
        **{f"parameter {role}": array for role, array in call.parameters.items()},
        **{f"state {role}": array for role, array in call.state.items()},
        **results_of(call),
    }
    for family, gradients in (
        ("input", dict(enumerate(call.input_gradients))),
        ("output", dict(enumerate(call.output_gradients))),
        ("parameter", call.parameter_gradients),
    ):
        named |= {gradient_name(f"{family} {key}"): array for key, array in gradients.items()}
    return {name: array for name, array in named.items() if array is not None}


def results_of(call: tl.Call) -> dict[str, tl.Array]:
    """Return, by name, the arrays that a forward pass fills."""
    return {
        **{f"output {at}": array for at, array in enumerate(call.outputs)},
        **{f"next state {role}": array for role, array in call.next_state.items()},
        **{f"update of {role}": array for role, array in call.updates.items()},
    }


def precision_of(site: tl.Site) -> np.dtype[Any]:
    """Return the dtype in which a site's floats are computed."""
    specs = [*site.outputs, *site.parameters.values(), *site.inputs]
    return next((s.dtype for s in specs if s and s.dtype.kind == "f"), np.dtype(np.float32))
