"""Following time through the traced code of a layer that declares nothing.

If its primitives treat each step by itself, the layer streams as it is. Otherwise they become
nodes, as maths on tensors does, and the rules for those say how far back it reaches.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

import tapeloom as tl
from tapeloom.extend import Node, conditions, place, sizes
from tapeloom.internal import build_graph
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Cut, Expression, dependents, in_order, make
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.recording import Outputs, TraceError, explaining
from tapeloom_plugins.formulas.tracing import trace_layer
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.tensor_maths.nodes import Wired, Wiring
from tapeloom_plugins.streaming.specs import Specs, fixed
from tapeloom_plugins.streaming.timing import TIME, RefusalError

_REARRANGING = ("reshape", "broadcast", "transpose")
_REDUCING = ("sum", "prod", "max", "argmax")
_ADVICE = (
    "If it treats each step by itself, declare its `mixed_axes`. If it needs earlier steps, keep "
    "them in its `state`"
)


def wired(
    node: Node, reads: Sequence[str], specs: Specs, code: Callable[..., Iterable[Wired]]
) -> list[Node]:
    """Return nodes that give a node's outputs by some code on tensors for the values `reads`."""

    def stand_in(at: int, spec: tl.Spec) -> tl.Input:
        shape = tuple(size if isinstance(size, int) else repr(size) for size in spec.shape)
        return tl.Input(f"input {at}", shape, None if spec.dtype == specs.dtype else spec.dtype)

    inputs = [stand_in(at, specs[name]) for at, name in enumerate(reads)]
    graph = build_graph(inputs, dict(zip(node.outputs, code(*inputs), strict=True)))[0]
    body = Body.of((source.name for source in inputs), graph.nodes, graph.outputs.values())
    nodes, results = body.placed(f"{node.name} > ", reads)
    for at, (output, result) in enumerate(zip(node.outputs, results, strict=True)):
        name = f"{node.name} > output {at}" if at else node.name
        nodes.append(Node(name, tl.layers.Identity(), (result,), (output,)))
    return nodes


def require_stepwise(node: Node, specs: Specs) -> None:
    """Refuse a layer unless its code treats each step alike and by itself."""
    if not _is_stepwise(_traced(node, specs)):
        raise RefusalError(f"reaches across time in a way that cannot be carried. {_ADVICE}")


def refuse_summing_up(node: Node, specs: Specs) -> None:
    """Refuse a layer with state that gives its steps a sum or maximum over all of the chunk's."""
    try:
        outputs = _traced(node, specs, stateful=True)
    except RefusalError:  # Its state is its declaration.
        return
    steps = [x for name, x in outputs.items() if name.startswith("output") and _time_axes(x)]

    def sums_up(x: Expression) -> bool:
        return x.operation in _REDUCING and bool(_time_axes(x.operands[0])) and not _time_axes(x)

    if not dependents(steps, sums_up).isdisjoint(steps):
        raise RefusalError("looks ahead: it gives earlier steps a value that sums up the chunk")


def as_nodes(node: Node, specs: Specs) -> list[Node] | None:
    """Return built-in nodes that compute what a layer does, if it reaches across time."""
    statistics = {source.name for source in specs.graph.parameters if source.statistic}
    uses = node.parameters
    if any(use.gradient_scale != 1 or use.name in statistics for use in uses.values()):
        return None
    reads = {f"input {at}": name for at, name in enumerate(node.inputs) if name}
    reads |= {f"parameter {role}": use.name for role, use in uses.items()}
    transposed = {f"parameter {role}" for role, use in uses.items() if use.transposed}

    def code(*inputs: tl.Input) -> list[Wired]:
        given = {k: x.T if k in transposed else x for k, x in zip(reads, inputs, strict=True)}
        wiring = Wiring(list(given.values()), 0)
        with explaining(type(node.layer).forward, specs.dtype), conditions.comparing_formulas():
            leaves = {x: wiring.expression(given[k]) for k, x in Formula(outputs).leaves.items()}
            results = _for_long_sequences(outputs, leaves, names)
            return [wiring.tensor(results[f"output {at}"]) for at in range(len(node.outputs))]

    try:
        outputs = _traced(node, specs)
        if _is_stepwise(outputs) or outputs != _traced(node, specs, training=True):
            return None
        own = _own_time(node, specs)
        every = (size for name in reads.values() for size in specs[name].shape)
        names = {axis: sizes.Size.axis(repr(axis)) for axis in sizes.free_axes(every)}
        names[TIME] = sizes.Size.axis(repr(own))
        return wired(node, list(reads.values()), specs, code)
    except tl.UsageError:  # It is refused, with the reason, when time is followed through it.
        return None


def _own_time(node: Node, specs: Specs) -> sizes.Length:
    """Return the size of a node's time axis, which its inputs must share."""
    found = {specs[name].shape[axis] for name in node.reads() for axis in specs.axes_of_time(name)}
    if len(found) != 1 or any(specs.follows_length(node.inputs[at]) for at in _settings(node)):
        raise RefusalError(f"depends on the sequence's length. {_ADVICE}")
    return found.pop()


def _settings(node: Node) -> list[int]:
    return [at for at in node.layer.value_inputs if at < len(node.inputs)]


def _traced(node: Node, specs: Specs, *, training: bool = False, stateful: bool = False) -> Outputs:
    """Trace a layer with `TIME` for its time axis, so that the result holds at every length."""
    own = _own_time(node, specs)
    inputs = [
        spec
        if spec is None or at in _settings(node)
        else spec.with_shape(*(TIME if size == own else size for size in spec.shape))
        for at, spec in enumerate(specs.inputs_of(node))
    ]
    parameters = {
        role: specs[use.name].with_shape(*specs[use.name].shape[:: -1 if use.transposed else 1])
        for role, use in node.parameters.items()
    }
    shapes = node.layer.state(*inputs) if stateful else {}
    state = {role: tl.Spec(shape, specs.dtype) for role, shape in shapes.items()}
    site = place(node, inputs, specs.dtype, training=training)
    try:
        site = attrs.evolve(site, parameters=parameters, state=state)
        return trace_layer(site, branching=True).outputs
    except TraceError as error:
        raise RefusalError(
            f"declares nothing about time, and {error.method} cannot be traced at every length. "
            f"{error.cause} {_ADVICE}"
        ) from None


def _time_axes(x: Expression) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if TIME in sizes.free_axes([size])]


def _is_stepwise(outputs: Outputs) -> bool:
    """Whether no primitive acts along time, or reads a position or the length."""
    strides: dict[Expression, sizes.Length] = {}  # In elements of the time axis, from step to step.
    counts: set[Expression] = set()  # The positions, which may only pick each step's own place.
    for x in in_order(outputs.values()):
        axes, timed = _time_axes(x), [each for each in x.operands if each in strides]
        numbers = attrs.astuple(x.setting) if isinstance(x.setting, Cut) else [x.setting]
        if len(axes) > 1 or (timed and not axes) or TIME in sizes.free_axes(numbers):
            return False
        if not axes:
            continue
        (axis,), found = axes, {strides[each] for each in timed}
        readers = counts.intersection(x.operands)
        if x.operation == "arange" or (readers and x.operation in _REARRANGING):
            counts.add(x)
        elif x.operation == "gather":
            source, *indices = x.operands
            picks = dict(enumerate(indices, x.setting))
            along = [picks.pop(at) for at in _time_axes(source) if at in picks]
            if not counts.issuperset(along) or counts.intersection([source, *picks.values()]):
                return False
        elif readers or axis in _acting_axes(x):
            return False
        if x.operation == "reshape" and timed:
            (source,) = timed
            stride = strides[source] * math.prod(source.shape[_time_axes(source)[0] + 1 :])
            found = {stride // (block := math.prod(x.shape[axis + 1 :]) or 1)}
            if stride % block != 0:
                return False
        strides[x] = found.pop() if found else 1
        if found or x.shape[axis] % (TIME * strides[x]) != 0:
            return False
    ends = [x for x in outputs.values() if x in strides]
    return all(x not in counts and x.shape[_time_axes(x)[0]] == TIME for x in ends)


def _acting_axes(x: Expression) -> Sequence[int]:
    """Return the axes of its result along which a primitive moves or joins elements."""
    known = (*_REARRANGING, *_REDUCING, "leaf", "unset", "random", "matmul")
    if x.operation in known or x.operation in operations.ELEMENTWISE:
        return ()
    if x.operation == "scatter":
        return range(x.setting, x.setting + len(x.operands) - 1)
    axis = getattr(x.setting, "axis", x.setting)
    return (axis,) if isinstance(axis, int) else range(x.ndim)


def _for_long_sequences(
    outputs: Outputs,
    leaves: Mapping[Expression, Expression],
    axes: Mapping[sizes.Size, sizes.Size],
) -> Outputs:
    """Return expressions on other leaves and free axes, without the clamping of slices."""

    def bound(place: sizes.Length | None, size: sizes.Length) -> sizes.Length | None:
        if place is None or isinstance(place, int):
            return place
        if (start := fixed(place)) is not None:
            return start
        end = fixed(place - size)
        return sizes.evaluate(place, axes) if end is None else end or None

    new = dict(leaves)
    for x in in_order(outputs.values(), leaves):
        operands, setting = list(x.operands), x.setting
        if x.operation == "concatenate":
            operands = [part for part in operands if fixed(part.shape[setting]) != 0]
        elif x.operation == "slice":
            size = operands[0].shape[setting.axis]
            start, stop = (bound(place, size) for place in (setting.start, setting.stop))
            setting = attrs.evolve(setting, start=start, stop=stop)
        elif x.operation == "size":
            setting = sizes.evaluate(setting, axes)
        shape = [sizes.evaluate(size, axes) for size in x.shape]
        new[x] = make(x.operation, [new[each] for each in operands], shape, x.dtype, setting)
        if x.operation == "reshape" and operands[0].ndim == x.ndim:
            gaps = (fixed(a - b) for a, b in zip(operands[0].shape, x.shape, strict=True))
            new[x] = new[operands[0]] if set(gaps) == {0} else new[x]
    return {name: new[x] for name, x in outputs.items()}
