"""Trying a layer that declares nothing: it must give in chunks what it gives on the whole."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.streaming.timing import RefusalError, Steps, Timing
from tapeloom_plugins.streaming.trials import Specs, Trials

_FIRST_CHUNKS = (1, 1, 3)
_LENGTHS = (2100, 300, 40, 8)  # Longest first: a lag shows only in a sequence longer than it.
_MOST_ELEMENTS = 2**22
_TOLERANCE = 1e-3  # Of the largest value, since chunks add up their terms in another order.


def probe(node: Node, timings: Mapping[str, Timing], trials: Trials) -> None:
    """Refuse a node that gives other values in chunks. `timings` has its inputs and outputs."""
    failure = None
    for length, inputs_for in itertools.product(_LENGTHS, (_made_up_inputs, _computed_inputs)):
        try:
            specs = trials.at(length)
            largest = max(specs[name].size for name in (*node.reads(), *node.outputs))
            if largest <= _MOST_ELEMENTS or length == _LENGTHS[-1]:
                with np.errstate(all="ignore"):
                    _compare(node, inputs_for(node, trials.graph, specs), timings, trials, length)
                return
        except RefusalError:
            raise
        except Exception as error:  # A layer may reject this length or these values in any way.
            failure = error
    warnings.warn(
        f"{node} is taken to stream unchecked, because it fails on made-up values: {failure!r}. "
        "Declare its `mixed_axes`.",
        tl.TapeloomWarning,
        stacklevel=2,
    )


def _made_up_inputs(node: Node, graph: Graph, specs: Specs) -> dict[str, tl.Array]:
    random = np.random.default_rng(0)
    return {name: _made_up(random, specs[name], least=0) for name in node.reads()}


def _computed_inputs(node: Node, graph: Graph, specs: Specs) -> dict[str, tl.Array]:
    """Run the nodes before this one, for a layer that takes only what they give."""
    random, arrays = np.random.default_rng(0), dict[str, tl.Array]()
    needed = attrs.evolve(graph, outputs={name: name for name in node.outputs}).pruned()
    for earlier in needed.nodes:
        for name in earlier.reads():
            if name not in arrays:
                arrays[name] = _made_up(random, specs[name], least=1)
        if earlier.name != node.name and specs[earlier.outputs[0]].value is None:
            call = _call(earlier, specs, arrays, {})
            earlier.layer.prepare(call)[0]()
            arrays.update(zip(earlier.outputs, call.outputs, strict=True))
    return {name: arrays[name] for name in node.reads()}


def _compare(
    node: Node,
    arrays: Mapping[str, tl.Array],
    timings: Mapping[str, Timing],
    trials: Trials,
    length: int,
) -> None:
    specs = trials.at(length)
    whole = _call(node, specs, arrays, {})
    forward, _ = node.layer.prepare(whole)
    forward()
    expected = [output.copy() for output in whole.outputs]
    if node.layer.stochastic:
        forward()
        if not all(map(_agree, whole.outputs, expected)):  # Noise leaves nothing to compare.
            return

    def part(name: str, array: tl.Array, start: int, count: int) -> tl.Array:
        steps = timings.get(name)
        if not isinstance(steps, Steps):
            return array
        shape, axis = array.shape, steps.axis
        places = array.reshape(
            *shape[:axis], -1, length + steps.extra, steps.inner, *shape[axis + 1 :]
        )
        chosen = places.take(np.arange(start, start + count + steps.extra), axis + 1)
        return chosen.reshape(*shape[:axis], -1, *shape[axis + 1 :])

    start, state = 0, dict[str, tl.Array]()
    rest = length - sum(_FIRST_CHUNKS)  # Cut in two, so that a slow drift with the place shows.
    for count in (*_FIRST_CHUNKS, rest // 2, rest - rest // 2):
        specs = trials.at(count)
        inputs = {
            name: part(name, array, start, count) if (known := specs[name].value) is None else known
            for name, array in arrays.items()
        }
        call = _call(node, specs, inputs, state)
        node.layer.prepare(call)[0]()
        for name, got, wanted in zip(node.outputs, call.outputs, expected, strict=True):
            due = isinstance(timings[name], Steps) or start + count == length
            if due and not _agree(got, part(name, wanted, start, count)):
                raise RefusalError(
                    "gives other values in chunks than on a whole sequence. A layer that needs "
                    "earlier steps must keep them in its `state`, and none can have later ones"
                )
        start, state = start + count, call.next_state


def _made_up(random: np.random.Generator, spec: tl.Spec, least: int) -> tl.Array:
    """Return values for a spec. Whole numbers, which may be ids, are `least` or one more."""
    if spec.value is not None:
        return spec.value
    if spec.dtype.kind != "f":
        return random.integers(least, least + 2, size=spec.shape).astype(spec.dtype)
    # Positive, for logarithms, and small, so that sums over a row do not saturate what follows.
    scale = max(spec.shape[-1:], default=1) ** -0.5
    return np.asarray(random.uniform(0.05, 1, spec.shape) * scale, spec.dtype)


def _call(
    node: Node, specs: Specs, arrays: Mapping[str, tl.Array], state: dict[str, tl.Array]
) -> tl.Call:
    layer = node.layer
    inputs: Sequence[Any] = [specs[name] if name else None for name in node.inputs]
    outputs = tuple(specs[name] for name in node.outputs)
    floats = [spec.dtype for spec in (*outputs, *filter(None, inputs)) if spec.dtype.kind == "f"]
    dtype = floats[0] if floats else np.float32
    parameters = {
        role: arrays[use.name].T if use.transposed else arrays[use.name]
        for role, use in node.parameters.items()
    }
    shapes = layer.state(*inputs)
    site = tl.Site(
        node,
        tuple(inputs),
        outputs,
        {role: tl.Spec(array.shape, array.dtype) for role, array in parameters.items()},
        {role: tl.Spec(shape, dtype) for role, shape in shapes.items()},
    )
    return tl.Call(
        np,
        site,
        tuple(arrays[name] if name else None for name in node.inputs),
        tuple(np.zeros(spec.shape, spec.dtype) for spec in outputs),
        parameters,
        {
            name: np.zeros(request.shape, request.dtype or outputs[0].dtype)
            for name, request in layer.scratch(site).items()
            if request.lifetime != "backward"
        },
        state or {role: np.zeros(shape, dtype) for role, shape in shapes.items()},
        {role: np.zeros(shape, dtype) for role, shape in shapes.items()},
        input_gradients=(None,) * len(inputs),
    )


def _agree(got: tl.Array, wanted: tl.Array) -> bool:
    numbers = wanted.astype(float)
    slack = _TOLERANCE * np.abs(numbers[np.isfinite(numbers)]).max(initial=1e-6)
    return got.shape == wanted.shape and np.allclose(got, wanted, 0, slack, equal_nan=True)
