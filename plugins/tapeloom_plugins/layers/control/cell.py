"""A cell whose step is a loop's body, so that the loop runs as any recurrent layer does."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

import tapeloom as tl
from tapeloom_plugins.formulas.tracer import Tracer


class Rows(NamedTuple):
    """How a body's value lies in a (batch, width) matrix of floats.

    Attributes:
        name: The value's name in the body.
        spec: Its shape and dtype there.
        axis: Its batch axis, or None if all of it is one row.
    """

    name: str
    spec: tl.Spec
    axis: int | None

    @property
    def shape(self) -> tl.Shape:
        """The shape of one row."""
        return tuple(int(size) for at, size in enumerate(self.spec.shape) if at != self.axis)

    @property
    def width(self) -> int:
        """The elements in one row."""
        return math.prod(self.shape)

    def value(self, xp: Any, matrix: Any) -> Any:
        """Return the value that a matrix holds."""
        if self.axis is None:
            value = matrix.reshape(self.shape)
        else:
            value = xp.moveaxis(matrix.reshape(len(matrix), *self.shape), 0, self.axis)
        kind = self.spec.dtype.kind
        return value if kind == "f" else value != 0 if kind == "b" else value.astype("int64")

    def matrix(self, xp: Any, value: Any) -> Any:
        """Return the matrix that holds a value."""
        rows = value if self.axis is None else xp.moveaxis(value, self.axis, 0)
        return rows.reshape(-1, self.width)


@attrs.frozen(eq=False)
class BoundStep:
    """A loop's body at one set of shapes, and where a cell keeps its values.

    Attributes:
        sites: What is left of the body after folding.
        known: The values that folding gave.
        previous: The states before a step.
        following: The states after it.
        columns: The entries of sequences, which lie side by side in the cell's input.
        shown: The step's outputs, unless they are just the first state.
        weights: The other values that it reads. Their roles are their names.
        projected: The value that the cell's gates hold, if they hold one.
    """

    sites: Sequence[tl.Site]
    known: Mapping[str, tl.Array]
    previous: Sequence[Rows]
    following: Sequence[Rows]
    columns: Sequence[Rows]
    shown: Sequence[Rows]
    weights: Mapping[str, tl.Shape]
    projected: Rows | None = None


@attrs.frozen
class LoopCell(tl.Cell):
    """A cell that runs a `BoundStep`. It exists only in bindings, and is never saved.

    Each of the loop's states has a block, padded with zeros to `units`. If anything is shown, one
    more block comes first and holds that, side by side, since the first block is a cell's output.
    """

    bound: BoundStep = attrs.field(repr=False)

    @property
    def gates(self) -> int:  # type: ignore[override]
        return self.bound.projected.width // self.units if self.bound.projected else 1

    @property
    def recurrent_gates(self) -> int:
        return 0

    @property
    def states(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("output",) * bool(self.bound.shown) + tuple(r.name for r in self.bound.previous)

    def step_parameters(self, features: int) -> dict[str, tl.Parameter]:
        own = {f"weight_{at}": tl.Parameter(s) for at, s in enumerate(self.bound.weights.values())}
        return super().step_parameters(features) | own

    def step(self, step: tl.Step) -> None:
        xp, bound, is_traced = step.xp, self.bound, isinstance(step.previous, Tracer)
        arrays = {k: v if is_traced else xp.asarray(v) for k, v in bound.known.items()}
        arrays |= {name: step.parameters[f"weight_{at}"] for at, name in enumerate(bound.weights)}
        for block, rows in enumerate(bound.previous, int(bool(bound.shown))):
            arrays[rows.name] = rows.value(xp, step.previous[block][:, : rows.width])
        if projected := bound.projected:
            arrays[projected.name] = projected.value(xp, xp.concatenate(list(step.gates), axis=1))
        start = 0
        for rows in () if projected else bound.columns:
            arrays[rows.name] = rows.value(xp, step.input[:, start : start + rows.width])
            start += rows.width
        for site in bound.sites:
            arrays.update(zip(site.node.outputs, _run(site, xp, arrays), strict=True))
        blocks = [bound.shown] * bool(bound.shown) + [[rows] for rows in bound.following]
        for block, contents in enumerate(blocks):
            start = 0
            for rows in contents:
                step.next[block, :, start : start + rows.width] = rows.matrix(xp, arrays[rows.name])
                start += rows.width
            if start < self.units:
                step.next[block, :, start:] = 0


def _run(site: tl.Site, xp: Any, arrays: Mapping[str, Any]) -> tuple[Any, ...]:
    """Run a layer's forward code on arrays, or on tracers."""
    layer = site.node.layer
    read: tuple[Any, ...] = tuple(arrays[name] if name else None for name in site.node.inputs)
    if layer.is_view(site):
        return (read[0].reshape(site.outputs[0].shape),)
    if isinstance(layer, tl.layers.Activation):  # Its `apply` works in place.
        return (tl.Activation.resolve(layer.function).forward(xp, read[0]),)
    outputs = tuple(xp.empty(spec.shape, spec.dtype) for spec in site.outputs)
    parameters = {
        role: arrays[use.name].T if use.transposed else arrays[use.name]
        for role, use in site.node.parameters.items()
    }
    if isinstance(layer, tl.Cell):
        return _one_step(layer, xp, read, parameters)
    scratch = {
        name: xp.empty(request.shape, request.dtype or outputs[0].dtype)
        for name, request in layer.scratch(site).items()
    }
    unwanted = (None,) * len(read)
    call = tl.Call(xp, site, read, outputs, parameters, scratch, input_gradients=unwanted)
    layer.prepare(call)[0]()
    return outputs


def _one_step(
    cell: tl.Cell, xp: Any, inputs: Sequence[Any], parameters: dict[str, Any]
) -> tuple[Any, ...]:
    """Run a cell on one time step, as an exported `LSTMCell` or `GRUCell` asks."""
    given, count, step = cell.by_role(inputs), cell.recurrent_gates, tl.Step()
    step.xp, step.input, step.parameters = xp, given.x[:, 0], parameters
    block, dtype = (len(given.x), cell.units), given.x.dtype

    def product(x: Any, role: str, rows: slice) -> Any:
        sums = x @ parameters[f"weight_{role}"][rows].T
        sums = sums + parameters[f"bias_{role}"][rows] if cell.bias else sums
        return sums.reshape(block[0], -1, cell.units).swapaxes(0, 1).copy()

    zeros = [xp.zeros(block, dtype)] * len(cell.states)
    step.previous = xp.stack(given.initial_state or zeros)
    step.gates = product(step.input, "ih", slice(None))
    step.recurrent = product(step.previous[0], "hh", slice(count * cell.units))
    if cell.additive:
        step.gates += step.recurrent
    step.next = xp.empty(step.previous.shape, dtype)
    step.saved = xp.empty((cell.saved_blocks, *block), dtype)
    cell.step(step)
    output = step.next[0][:, None] if cell.return_sequences else step.next[0]
    return (output, *list(step.next) * cell.return_state)
