"""Turning a loop, at one set of shapes, into a scan of one row that holds its whole batch."""

import functools
from collections.abc import Sequence

import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, delaying_forks, place
from tapeloom_plugins.formulas.contracts import can_be_traced
from tapeloom_plugins.layers.control.body import Body, Inlining, Nesting, cache_key


def swept(
    node: Node, body: Body, states: int, sequences: int, inputs: Sequence[tl.Spec], dtype: np.dtype
) -> list[Node] | None:
    """Return nodes that run a loop as a scan, or None if its body does not allow that."""
    if all(spec.value is not None for spec in inputs):
        return None  # Written out, it folds to constants.
    first, second, parts = states, states + sequences, Inlining(node)
    moving = [x.with_shape(*x.shape[at >= first :]) for at, x in enumerate(inputs[:second])]
    if (scan := _scan_for(body, states, tuple(moving), cache_key(inputs[second:]), dtype)) is None:
        return None
    head, *rest = (parts.add(tl.layers.Unsqueeze(0), name) for name in node.inputs[first:second])
    values = [
        k for k, x in zip(node.inputs[second:], inputs[second:], strict=True) if x.value is None
    ]
    made = parts.add_many(
        scan, len(node.outputs), head, None, None, *rest, *node.inputs[:first], *values
    )
    shown = len(made) - states
    return parts.giving(
        [parts.add(tl.layers.Squeeze(0), k) for k in (*made[shown:], *made[:shown])]
    )


@functools.lru_cache(64)  # With the same layer, a sequence of another length compiles nothing.
def _scan_for(
    body: Body,
    states: int,
    moving: tuple[tl.Spec, ...],
    fixed: tuple[tuple[tl.Spec, bytes | None], ...],
    dtype: np.dtype,
) -> tl.Layer | None:
    with delaying_forks():
        from tapeloom_plugins.formulas.tracing import trace_layer
        from tapeloom_plugins.layers.control.scan import Scan

    values = dict(zip(body.inputs[len(moving) :], (spec for spec, _ in fixed), strict=True))
    given = {f"given {name}": spec for name, spec in values.items() if spec.value is None}
    now = [f"given {name}" for name in body.inputs[: len(moving)]]
    parts = Inlining(Node("step", tl.layers.Identity(), (), ()))
    read = [parts.add(tl.layers.Squeeze(0), name) for name in now]
    read += [
        f"given {k}" if x.value is None else parts.constant(x.value) for k, x in values.items()
    ]
    results = [parts.add(tl.layers.Unsqueeze(0), k) for k in parts.run(body, read, "body")]
    step = Body.of([*now, *given], parts.nodes, results)
    scan = Scan(step, body.inputs[:states], len(moving) - states, (False,) * (states + len(given)))
    head, *rest = (spec.with_shape(1, 2, *spec.shape) for spec in moving[states:])
    inputs = [head, None, None, *rest, *moving[:states], *given.values()]
    try:
        sites, specs = body.infer([*moving, *values.values()], dtype)
        layers = [site.node.layer for site in sites]
        is_plain = all(can_be_traced(x) and not isinstance(x, Nesting) for x in layers)
        if not is_plain or [specs[name] for name in body.outputs[:states]] != list(moving[:states]):
            return None
        trace_layer(place(Node("", scan, (), ()), inputs, dtype))
    except tl.UsageError:  # Its shapes may follow the step's number.
        return None
    return scan
