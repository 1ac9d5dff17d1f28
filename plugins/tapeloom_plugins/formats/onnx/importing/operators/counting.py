"""Finding how many steps a Loop takes, which must be bounded before it runs."""

from collections.abc import Collection

import numpy as np

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formats.onnx.importing.operators.branches import if_layer, needed_by
from tapeloom_plugins.formats.onnx.importing.operators.repeating import Repetition
from tapeloom_plugins.formats.onnx.importing.values import Origin
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.branch import If
from tapeloom_plugins.layers.control.counter import LoopCounter

_MOST_UNCERTAIN_STEPS = 10_000
_ENDLESS = np.int64(np.iinfo(np.int64).max)


def counted(
    loop: Repetition, step: str, condition: str, true: str, wanted: Collection[str]
) -> dict[str, str]:
    """Give the loop its steps as sequences. Return the final values of the states that only count.

    Args:
        loop: It loses those states.
        step: The name of the step's number.
        condition: The body's result that says whether to go on.
        true: A constant.
        wanted: The states whose final values are read.
    """
    operator, origin = loop.operator, loop.operator.scope.values.origin
    limit, going = operator.input(0), operator.input(1) or true
    if limit and origin(limit) > Origin.NUMBERS:
        raise tl.UsageError(
            "has a trip count that is computed from the data, so it has no bound before it runs. "
            "Take the count from a constant, a shape or an integer input."
        )
    if origin(going) > Origin.NUMBERS or not _only_counts(loop, step, condition, Origin.NUMBERS):
        _stop_at_run_time(loop, step, condition, going, true)
        return {}

    # Counters and indices are worked out with the condition, so that the rest can be a cell.
    indices = [str(n.inputs[1]) for n in loop.nodes if type(n.layer) is tl.layers.Gather]
    counters = _behind(loop, [condition])[1]
    others = [name for name in (*loop.states, *indices) if name in loop.moving and name != step]
    others = [n for n in others if n in counters or _only_counts(loop, step, n, Origin.SHAPES)]
    counters = [name for name in loop.states if name in _behind(loop, [condition, *others])[1]]
    states = {name: loop.states[name] for name in counters}
    remaining = [after for name, (_, after) in loop.states.items() if name not in states]
    read = needed_by([*remaining, *loop.shown], loop.nodes, others)[1]
    reports = [name for name in dict.fromkeys([*counters, *others]) if name in read]
    steps, *results = _add_counter(loop, step, [limit, going], condition, counters, reports)
    loop.states = {name: pair for name, pair in loop.states.items() if name not in states}
    loop.sequences = {step: steps, **dict(zip(reports, results[len(counters) :], strict=True))}
    loop.step = step
    return {name: final for name, final in zip(counters, results, strict=False) if name in wanted}


def _behind(loop: Repetition, values: list[str]) -> tuple[list[Node], list[str]]:
    """Return the nodes that some values depend on in any step, and all that those take in."""
    while True:
        nodes, read = needed_by(values, loop.nodes)
        later = [loop.states[name][1] for name in read if name in loop.states]
        if set(later) <= set(values):
            return nodes, read
        values = [*values, *later]


def _only_counts(loop: Repetition, step: str, value: str, most: Origin) -> bool:
    """Whether a value can be worked out for every step from what is known at binding."""
    values, (nodes, read) = loop.operator.scope.values, _behind(loop, [value])

    def is_known(name: str) -> bool:
        if name not in loop.states:
            return name == step or values.origin(name) <= most
        # A float that comes from an input must stay in the loop, or it would lose its gradient.
        dtype = values.describe(initial := loop.states[name][0])[0]
        is_float = dtype is None or dtype.kind == "f"
        return values.origin(initial) <= (Origin.SHAPES if is_float else most)

    def keeps_shapes(node: Node) -> bool:
        deciding = (name for at, name in enumerate(node.inputs) if at in node.layer.value_inputs)
        return not loop.moving.intersection(deciding)

    is_plain = all(keeps_shapes(n) and not (n.parameters or n.layer.stochastic) for n in nodes)
    return is_plain and all(map(is_known, read))


def _add_counter(
    loop: Repetition,
    step: str,
    bounds: list[str | None],
    condition: str,
    counters: list[str],
    reports: list[str],
) -> list[str]:
    operator, (limit, going) = loop.operator, bounds
    results = [condition, *(loop.states[name][1] for name in counters), *reports]
    nodes, read = needed_by(results, loop.nodes)
    values = [name for name in read if name not in (step, *counters)]
    layer = LoopCounter(Body.of([step, *counters, *values], nodes, results), len(counters))
    inputs = [going, *(loop.states[name][0] for name in counters), *values]
    given = operator.add(layer, limit or _ENDLESS, *inputs, outputs=len(results))
    operator.flush()
    return list(given)


def _stop_at_run_time(loop: Repetition, step: str, condition: str, going: str, true: str) -> None:
    """Make the loop take all the steps that its bound allows, and skip those after it stops."""
    operator, limit = loop.operator, loop.operator.input(0)
    if loop.shown:
        raise tl.UsageError(
            "stops on a value that it computes, so the length of its stacked outputs is not known "
            "before it runs. Let it take every step, or use only its final states."
        )
    bound = _bound(loop, step, condition)
    stated = operator.scope.values.certain(limit) if limit else _ENDLESS
    if bound is None and stated is not None and stated.item() > _MOST_UNCERTAIN_STEPS:
        raise tl.UsageError(
            "stops only on a value that it computes, and no loop runs without a bound. Give it a "
            f"trip count of at most {_MOST_UNCERTAIN_STEPS:,}."
        )
    counters = [name for name in loop.states if name in _behind(loop, [bound or true])[1]]
    loop.sequences = {step: _add_counter(loop, step, [limit, true], bound or true, counters, [])[0]}

    live, flag, names = f"{step} > live", f"{step} > goes on", list(loop.states)
    scalar = Node(flag, tl.layers.Reshape(()), (condition,), (flag,))
    taken = [*loop.nodes, scalar], [flag, *(after for _, after in loop.states.values())]
    layer, values = if_layer([taken, ([], [live, *names])])
    following = tuple(f"{name} > next" for name in (live, *names))
    loop.nodes = [Node(f"{step} > unless stopped", layer, (live, *values), following)]
    initial = [operator.add(tl.layers.Reshape(()), going), *(v for v, _ in loop.states.values())]
    loop.states = dict(zip([live, *names], zip(initial, following, strict=True), strict=True))


def _bound(loop: Repetition, step: str, condition: str) -> str | None:
    """Return a value that only counts, and without which the condition cannot hold."""
    if condition in loop.moving and _only_counts(loop, step, condition, Origin.NUMBERS):
        return condition
    maker = next((node for node in loop.nodes if condition in node.outputs), None)
    if maker is None:
        return None
    layer, terms = maker.layer, list[str | None]()
    if isinstance(layer, tl.layers.And):
        terms = list(maker.inputs)
    elif isinstance(layer, If):  # PyTorch writes `a and b` as `b if a else False`.
        outer = dict(zip(layer.otherwise.inputs, maker.inputs[1:], strict=True))
        other = outer.get(layer.otherwise.outputs[maker.outputs.index(condition)])
        known = loop.operator.scope.values.certain(other) if other else None
        terms = [maker.inputs[0]] if known is not None and not known.any() else []
    return next(filter(None, (_bound(loop, step, str(name)) for name in terms)), None)
