"""A layer's call as a formula sees it: the names of its arrays, and tracers for them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import conditions
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Draw, DType, Expression, leaf, make
from tapeloom_plugins.formulas.formula import gradient_name
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.tracer import Tracer, Value, as_dtype, call, refuse, shape_of, tracer

_SIZE_POSITIONS = {"random": 0, "standard_normal": 0, "standard_exponential": 0, "integers": 2}


def read_only(name: str, shape: tl.Shape, dtype: DTypeLike | None = None) -> Any:
    """Return a tracer for the leaf `name`, which the author's code may not change."""
    return Tracer(leaf(name, shape, as_dtype(dtype)), read_only=f"its {name}")


class Generator:
    """The `call.random` of traced code. It records each draw, to be made anew in each pass."""

    def __init__(self, first: int = 0) -> None:
        self._order = itertools.count(first)

    def _draw(self, method: str, *arguments: Any, out: Tracer | None = None, **options: Any) -> Any:
        if any(isinstance(given, Tracer) for given in (*arguments, *options.values())):
            refuse("a draw's settings must be plain numbers. Scale and shift a standard draw")
        size = options.pop("size", None if out is None else out.shape)
        if len(arguments) - 1 == _SIZE_POSITIONS.get(method):
            arguments, size = arguments[:-1], arguments[-1]
        sized = {} if size is None else {"size": 1}
        sample = np.asarray(
            getattr(np.random.default_rng(0), method)(*arguments, **options, **sized)
        )
        shape = sample.shape if size is None else shape_of(size)
        if size is not None and sample.ndim > 1:
            refuse(f"a draw of several numbers at a time, as {method} makes, takes no size")
        draw = Draw(next(self._order), method, arguments, tuple(options.items()), size is not None)
        dtype = as_dtype(None if sample.dtype.kind == "f" else sample.dtype)
        return call("positive", make("random", (), shape, dtype, draw), out=out)

    def _standard(self, method: str, size: object, *settings: Value) -> Any:
        with conditions.comparing_formulas():
            shape = operations.broadcast_shapes(*(tracer(each).shape for each in settings))
        return self._draw(method, shape if size is None else size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: object = None) -> Any:
        return loc + scale * self._standard("standard_normal", size, loc, scale)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: object = None) -> Any:
        return low + (high - low) * self._standard("random", size, low, high)

    def __getattr__(self, method: str) -> Callable[..., Tracer]:
        return functools.partial(self._draw, method)


class TracedCall(tl.Call):
    """A call whose arrays are tracers.

    Attributes:
        saw_site: Whether the code has looked at its site, and so may depend on the mode.
    """

    saw_site = False

    def __getattribute__(self, name: str) -> Any:
        if name == "site":
            self.saw_site = True
        return super().__getattribute__(name)

    @functools.cached_property
    def random(self) -> Any:
        return Generator()

    def sum_across_ranks(self, array: tl.Array) -> None:
        refuse("a sum across ranks cannot be traced")


def traced_call(site: tl.Site, inputs: Sequence[Expression | None] | None = None) -> TracedCall:
    """Return a call for a site, on `inputs` or else on leaves that are named as in `arrays_of`."""
    layer = site.node.layer

    def argument(at: int, spec: tl.Spec) -> object:
        if at in layer.value_inputs:
            return spec.value
        given = inputs and inputs[at]
        return (
            Tracer(given, read_only=f"its input {at}")
            if given
            else read_only(f"input {at}", spec.shape, spec.dtype)
        )

    declared = layer.parameters(*site.inputs) if site.updating else {}
    scratch = {} if isinstance(layer, tl.Cell) else layer.scratch(site)  # A cell's is its driver's.
    return TracedCall(
        xp,
        site,
        tuple(None if spec is None else argument(at, spec) for at, spec in enumerate(site.inputs)),
        tuple(xp.empty(spec.shape, spec.dtype) for spec in site.outputs),
        {
            role: read_only(f"parameter {role}", s.shape, s.dtype)
            for role, s in site.parameters.items()
        },
        {
            name: xp.empty(request.shape, request.dtype or site.outputs[0].dtype)
            for name, request in scratch.items()
        },
        {role: read_only(f"state {role}", spec.shape) for role, spec in site.state.items()},
        {role: xp.empty(spec.shape) for role, spec in site.state.items()},
        {role: xp.empty(each.shape) for role, each in declared.items() if each.statistic},
        input_gradients=(None,) * len(site.inputs),
    )


def run_forward(layer: tl.Layer, site: tl.Site, call: tl.Call) -> None:
    """Fill a call's outputs as a model would, also for a view or a layer with its own `prepare`."""
    with conditions.comparing_formulas():
        is_view = layer.is_view(site)
    if is_view:
        call.output[...] = call.input.reshape(call.output.shape)
    else:
        layer.prepare(call)[0]()


def applied(site: tl.Site, inputs: Sequence[Expression | None] | None = None) -> Expression:
    """Return what a layer with one output and no parameters makes of some expressions."""
    run_forward(site.node.layer, site, call := traced_call(site, inputs))
    return tracer(call.output).expression


def arrays_of(call: tl.Call) -> dict[str, tl.Array]:
    """Return a call's arrays and gradients under the names that its formula uses."""
    named: dict[str, tl.Array | None] = {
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


def precision_of(site: tl.Site) -> DType:
    """Return the dtype in which a site's floats are computed."""
    specs = [*site.state.values(), *site.outputs, *site.parameters.values(), *site.inputs]
    return next((s.dtype for s in specs if s and s.dtype.kind == "f"), np.dtype(np.float32))
