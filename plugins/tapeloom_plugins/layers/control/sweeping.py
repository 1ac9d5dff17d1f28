"""Turning a loop, at one set of shapes, into a recurrent cell and the nodes that feed it.

The cell's step is traced from the body, so it is right whichever axis is taken for the batch. The
choice only decides whether the rows stay apart, which the compiled sweep needs.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, Use, delaying_forks
from tapeloom_plugins.formulas.contracts import is_forward_only
from tapeloom_plugins.layers.control.body import Body, Inlining, Nesting, cache_key

if TYPE_CHECKING:
    from tapeloom_plugins.layers.control.cell import BoundStep, LoopCell, Rows

_LARGEST_EXACT = 2**24  # Of the integers that float32 holds.


def swept(
    node: Node, body: Body, states: int, sequences: int, inputs: Sequence[tl.Spec], dtype: Any
) -> list[Node] | None:
    """Return nodes that run a loop as a cell, or None if its body does not allow that."""
    if all(spec.value is not None for spec in inputs):
        return None  # Written out, it folds to constants.
    moving = [spec.with_shape(*spec.shape) for spec in inputs[:states]]
    for spec in inputs[states : states + sequences]:
        is_small = spec.value is not None and np.abs(spec.value).max(initial=0) < _LARGEST_EXACT
        moving.append(tl.Spec(spec.shape[1:], spec.dtype if is_small else _carried(spec.dtype)))
    fixed = cache_key(inputs[states + sequences :])
    found = _cell_for(body, states, tuple(moving), fixed, np.dtype(dtype))
    return found and _wired(node, body, states, inputs[states].shape[0], dtype, *found)


def _carried(dtype: np.dtype[Any]) -> Any:
    """Return a dtype that no cell takes in place of integers that floats may not hold exactly."""
    return np.uint64 if dtype.kind in "iu" else dtype


@functools.lru_cache(64)  # With the same cell, a sequence of another length compiles nothing.
def _cell_for(
    body: Body, states: int, moving: tuple[tl.Spec, ...], fixed: tuple[Any, ...], dtype: Any
) -> "tuple[LoopCell, int, tl.Site | None] | None":
    """Return the cell, its batch size, and the product that it leaves to the driver."""
    with delaying_forks():
        from tapeloom_plugins.formulas.recording import TraceError
        from tapeloom_plugins.formulas.tracing import trace_step
        from tapeloom_plugins.layers.control.cell import BoundStep, LoopCell, Rows

    try:
        sites, specs = body.infer([*moving, *(spec for spec, _ in fixed)], dtype)
    except tl.UsageError:  # Its shapes may follow the step's number.
        return None
    read = {name for site in sites for name in site.node.reads()}.union(body.outputs)
    before, after = body.inputs[:states], body.outputs[:states]
    entries = [name for name in body.inputs[states : len(moving)] if name in read]
    shown = body.outputs[states:]
    weights = [n for n in body.inputs[len(moving) :] if n in read and specs[n].value is None]
    computed = [name for site in sites for name in site.node.outputs]
    if not (
        all(specs[old] == specs[new] for old, new in zip(before, after, strict=True))
        and all(specs[name].dtype in (dtype, bool) for name in body.outputs)
        and all(specs[name].dtype in (dtype, bool, "int64") for name in (*entries, *computed))
        and all(specs[name].dtype == dtype for name in weights)
        and all(specs[name].size for name in read)
        and all(_is_traceable(site) for site in sites)
    ):
        return None
    batch = _batch_size([specs[name].shape for name in (*body.outputs, *entries)])

    def rows(names: Sequence[str]) -> list[Rows]:
        return [Rows(name, specs[name], _batch_axis(specs[name].shape, batch)) for name in names]

    known = {name: value for name in read if (value := specs[name].value) is not None}
    shown = () if states and shown == after[:1] else shown
    units = max([sum(each.width for each in rows(shown)), *(each.width for each in rows(before))])
    # What has a row for each sample, such as a decoder's context, travels as a state does.
    factors = {use.name for site in sites for use in site.node.parameters.values()}
    rowed = [n for n in weights if specs[n].shape[:-1] == (batch,) != (1,) and n not in factors]
    kept = [each for each in rows(rowed) if each.width <= units]
    shapes = {name: specs[name].shape for name in weights if all(name != r.name for r in kept)}
    previous, following = rows(before) + kept, rows(after) + kept
    bound = BoundStep(sites, known, previous, following, rows(entries), rows(shown), shapes)
    if product := _input_product(bound, units):
        (projected,) = rows(product.node.outputs)
        others = [site for site in sites if site is not product]
        used = {name for site in others for name in site.node.reads()}.union(body.outputs)
        shapes = {name: shape for name, shape in shapes.items() if name in used}
        bound = attrs.evolve(bound, sites=others, weights=shapes, projected=projected)
    cell = LoopCell(units, bound, bias=False, return_state=True)
    features = sum(each.width for each in bound.columns) or 1
    try:
        trace_step(cell, tl.Spec((batch, 1, features), dtype), dtype)
    except TraceError:
        return None
    return cell, batch, product


def _is_traceable(site: tl.Site) -> bool:
    """Whether the gradient that is derived from a node's forward code is sure to be its own."""
    layer = site.node.layer
    if isinstance(layer, tl.Cell):
        given = layer.by_role(site.inputs)
        is_whole = layer.recurrent_gates == layer.gates and not (layer.bidirectional or layer.noise)
        is_usual = type(layer) in (tl.layers.RNN, tl.layers.GRU, tl.layers.LSTM) and is_whole
        return is_usual and given.x.shape[1] == 1 and not (given.lengths or given.resets)
    is_ours = type(layer).__module__.startswith("tapeloom_plugins.")
    is_plain = layer.differentiable and not layer.stochastic and not layer.constant_inputs
    return is_plain and not isinstance(layer, Nesting) and (is_ours or is_forward_only(layer))


def _batch_size(shapes: Sequence[tl.Shape]) -> int:
    """Return a size that every shape has before its features, or else 1."""
    common = (n for n in shapes[0][:-1] if all(n in (shape[:-1] or shape) for shape in shapes))
    return next((int(size) for size in common if size > 1), 1)


def _batch_axis(shape: tl.Shape, batch: int) -> int | None:
    axes = [axis for axis, size in enumerate(shape[:-1] or shape) if size == batch]
    return axes[-1] if batch > 1 else None


def _input_product(bound: "BoundStep", units: int) -> tl.Site | None:
    """Return the product that alone reads the only sequence, which can be done for all steps."""
    if len(bound.columns) != 1 or (entry := bound.columns[0]).spec.shape[-1:] != (entry.width,):
        return None
    readers = [site for site in bound.sites if entry.name in site.node.reads()]
    if len(readers) != 1 or any(r.name == entry.name for r in (*bound.following, *bound.shown)):
        return None
    node, layer = readers[0].node, readers[0].node.layer
    if type(layer) is not tl.layers.Dense or layer.activation or layer.units % units:
        return None
    is_fixed = all(use.name in bound.weights for use in node.parameters.values())
    return readers[0] if is_fixed and not layer.bias else None


def _wired(
    node: Node,
    body: Body,
    states: int,
    length: int,
    dtype: Any,
    cell: "LoopCell",
    batch: int,
    product: tl.Site | None,
) -> list[Node]:
    parts, layers, bound = Inlining(node), tl.layers, cell.bound
    outer: dict[str, Any] = dict(zip(body.inputs, node.inputs, strict=True))

    def zeros(*shape: int) -> str:
        return parts.constant(np.zeros(shape, dtype))

    def packed(rows: "Rows", *time: int) -> str:
        """Return a value from outside as (batch, *time, width) floats."""
        value = outer[rows.name]
        if rows.spec.dtype.kind != "f":
            value = parts.add(layers.Cast("float"), value)
        if order := _batch_first(rows, len(time)):
            value = parts.add(layers.Transpose(order), value)
        return parts.add(layers.Reshape((batch, *time, rows.width)), value)

    def unpacked(rows: "Rows", value: str, start: int, *time: int) -> str:
        """Undo `packed`, for columns from `start`."""
        if rows.width < cell.units:
            value = parts.add(layers.Slice(start, start + rows.width, -1), value)
        leading = () if rows.axis is None else (batch,)
        value = parts.add(layers.Reshape((*leading, *time, *rows.shape)), value)
        if order := _batch_first(rows, len(time)):
            value = parts.add(layers.Transpose(tuple(np.argsort(order).tolist())), value)
        return value if rows.spec.dtype.kind == "f" else parts.add(layers.Cast("bool"), value)

    x, *others = [packed(rows, length) for rows in bound.columns] or [zeros(batch, length, 1)]
    x = parts.add(layers.Concatenate(-1), x, *others) if others else x
    initial = [zeros(batch, cell.units)] if bound.shown else []
    for rows in bound.previous:
        block, margin = packed(rows), cell.units - rows.width
        initial.append(parts.add(layers.Pad((0, margin), -1), block) if margin else block)
    roles = {f"weight_{at}": Use(outer[name]) for at, name in enumerate(bound.weights)}
    if product is None:  # Every cell has gates, though this one does not read them.
        roles["weight_ih"] = Use(zeros(cell.units, sum(r.width for r in bound.columns) or 1))
    else:
        use = product.node.parameters["weight"]
        roles["weight_ih"] = Use(outer[use.name], use.transposed)
    sequence, *final = parts.add_many(cell, 1 + len(initial), x, None, *initial, **roles)
    blocks = final[bool(bound.shown) :]
    pairs = zip(bound.previous[:states], blocks, strict=False)
    results = [unpacked(rows, block, 0) for rows, block in pairs]
    start = 0
    for rows in bound.shown or bound.following[: len(node.outputs) - len(results)]:
        results.append(unpacked(rows, sequence, start, length))
        start += rows.width
    return parts.giving(results)


def _batch_first(rows: "Rows", leading: int) -> tuple[int, ...] | None:
    """Return the order that puts the batch before `leading` more axes, or None if it is there."""
    if rows.axis is None or not (axis := rows.axis + leading):
        return None
    return (axis, *(at for at in range(rows.spec.ndim + leading) if at != axis))
