"""The formula of a body: its layers' forward code, run one after another on tracers."""

from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import (
    Expression,
    constant,
    held_as,
    in_order,
    leaf,
    make,
    replaced,
)
from tapeloom_plugins.formulas.scans import Several
from tapeloom_plugins.formulas.tracer import as_dtype, precision
from tapeloom_plugins.formulas.unfolding import unfolded
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.formulas import formula_for
from tapeloom_plugins.layers.control.tracing import trace_node


class TracedStep:
    """A body as the step of a scan.

    Args:
        body: From the states, one entry of each sequence and `values`, to the states and outputs.
        moving: The shapes and dtypes of the states and the entries.
        values: Its other inputs.
        call: The traced call of the layer that holds it.

    Attributes:
        draws: The random numbers of one step. They are the entries of further sequences.
    """

    def __init__(
        self, body: Body, moving: Sequence[tl.Spec], values: Several, call: tl.Call
    ) -> None:
        self._call, self._values = call, values
        self._moving = [leaf(at, s.shape, as_dtype(s.dtype)) for at, s in enumerate(moving)]
        # The values become leaves too, so that none of theirs is taken for the body's own.
        self._fixed = [
            x if _spec(x).value is not None else leaf(-1 - at, x.shape, x.dtype)
            for at, x in enumerate(values)
        ]
        self._known = dict(zip(body.inputs, (*self._moving, *self._fixed), strict=True))
        sites, self._specs = body.infer(list(map(_spec, self._known.values())), precision())
        self._folded = {name: node for node in body.graph().nodes for name in node.outputs}
        for site in sites:
            self._run(site)
        self._results = list(map(self._value, body.outputs))
        self.draws = [node for node in in_order(self._results) if node.operation == "random"]

    def drawn(self, time: int, axis: int) -> list[Expression]:
        """Return the random numbers of all steps, with time as the axis `axis`."""
        found = []
        for x in self.draws:
            shape = (*x.shape[:axis], *[1] * (axis - x.ndim), time, *x.shape[axis:])
            found.append(make("random", (), shape, x.dtype, attrs.evolve(x.setting, is_sized=True)))
        return found

    def __call__(self, states: Several, entries: Several) -> tuple[Several, Several]:
        read = (*self._moving, *self.draws, *self._fixed)
        pairs = zip(read, (*states, *entries, *self._values), strict=True)
        given = {old: operations.reshape(new, old.shape) for old, new in pairs}
        found = replaced(self._results, given)
        return found[: len(states)], found[len(states) :]

    def _value(self, name: str) -> Expression:
        spec = self._specs[name]
        if name not in self._known and spec.value is not None and not spec.is_free:
            self._known[name] = constant(spec.value, as_dtype(spec.dtype))
        elif name not in self._known:  # It was folded, but follows a free axis.
            node, specs = self._folded[name], self._specs
            inputs = tuple(specs[read] if read else None for read in node.inputs)
            self._run(tl.Site(node, inputs, tuple(specs[written] for written in node.outputs)))
        return self._known[name]

    def _run(self, site: tl.Site) -> None:
        node, layer = site.node, site.node.layer
        site = attrs.evolve(site, training=self._call.training)
        inputs = [
            self._value(name) if name and at not in layer.value_inputs else None
            for at, name in enumerate(node.inputs)
        ]
        parameters = {}
        for role, use in node.parameters.items():
            weight = self._value(use.name)
            order = range(weight.ndim)[:: -1 if use.transposed else 1]
            parameters[role] = operations.transpose(weight, order)
        results = trace_node(site, inputs, parameters, self._call.random)  # type: ignore[arg-type]
        results = unfolded(results) if formula_for(layer) else results
        self._known |= {name: results[f"output {at}"] for at, name in enumerate(node.outputs)}


def _spec(x: Expression) -> tl.Spec:
    source, is_fixed = operations.unbroadcast(x), not sizes.free_axes(x.shape)
    is_known = is_fixed and source.operation == "constant"
    value = np.broadcast_to(source.value, x.shape) if is_known else None
    return tl.Spec(x.shape, held_as(x.dtype, precision()), value)
