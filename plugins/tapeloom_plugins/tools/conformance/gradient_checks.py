"""Checks on a layer's backward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.tools.conformance.comparing import (
    ROUNDING,
    ConformanceError,
    difference,
    require_alike,
)
from tapeloom_plugins.tools.conformance.probe import Probe
from tapeloom_plugins.tools.conformance.rig import (
    Arrays,
    Rig,
    by_name,
    gradient_label,
    output_gradients,
    run,
)

_STEP = 1e-6
_RELATIVE, _ABSOLUTE = 1e-5, 1e-6


def gradients(rig: Rig) -> None:
    """Every gradient matches central differences in float64, in training and out of it."""
    for training, batch, mode in ((True, 3, "In training"), (False, 1, "Out of training")):
        model, arrays = rig.model(), rig.arrays(batch)
        results = run(model, arrays, training=training)
        if found := _against_differences(model, arrays, results, training):
            raise ConformanceError(
                f"{mode}, at batch size {batch}, {found}. If the gradient is not meant to be the "
                "derivative, set surrogate_gradient = True on the class."
            )


def frozen_gradients(rig: Rig) -> None:
    """Each gradient comes out the same when it is the only one that is wanted."""
    model, arrays = rig.model(), rig.arrays()
    everything, graph = run(model, arrays), model.graph
    floats = {name: array for name, array in arrays.items() if gradient_label(name) in everything}
    # As parameters, inputs can be frozen too, as the data is for a model's first layer.
    sources = [*graph.parameters, *(tl.Parameter(a.shape, name=k) for k, a in floats.items())]
    for name in [str(s.name) for s in sources if gradient_label(str(s.name)) in everything]:
        alone = attrs.evolve(
            graph,
            inputs=tuple(source for source in graph.inputs if source.name not in floats),
            parameters=tuple(attrs.evolve(s, trainable=s.name == name) for s in sources),
        )
        weights = {**model.parameters, **floats}
        frozen = tl.Model.from_graph(alone, weights, dtype="float64", backend="numpy", threads=1)
        try:
            results = run(frozen, {k: array for k, array in arrays.items() if k not in floats})
        except (KeyError, TypeError, AttributeError) as error:
            raise ConformanceError(
                f"When only {name} needs a gradient, backward raises {error!r}. Leave out "
                "input gradients that are None, and roles that call.parameter_gradients lacks."
            ) from error
        expected = {label: everything[label] for label in results}
        require_alike(results, expected, f"When only {name} needs a gradient, {{}}.", ROUNDING)


def used_twice(rig: Rig) -> None:
    """Gradients add up when an input, the layer and its parameters each have several uses."""
    graph, arrays = rig.graph(), rig.arrays()
    other = {name: f"other_{name}" for name in arrays}
    descriptions = list(rig.drawn.items())
    merged = {name: next(k for k, d in descriptions if d == given) for name, given in descriptions}
    if any(node.layer.constant_inputs for node in graph.nodes):
        merged = {}  # A loss's prediction must not double as its target.
    copies = [_copied(graph, "again_", merged), _copied(graph, "other_", other)]
    graph = attrs.evolve(
        graph,
        inputs=(*graph.inputs, *(attrs.evolve(s, name=other[s.name]) for s in graph.inputs)),
        nodes=(*graph.nodes, *(node for nodes, _ in copies for node in nodes)),
        outputs={**graph.outputs, **copies[0][1], **copies[1][1]},
    )
    arrays |= {other[name]: array for name, array in rig.arrays(seed=1).items()}
    model, watched = rig.model(graph), rig.model(graph)
    watched.backend = Probe(lambda label: "_gradients" in label, rubbish=0.5)
    results = run(watched, arrays)
    if rig.has_surrogate_gradient:
        found = difference(results, run(model, arrays))
    else:
        found = _against_differences(model, arrays, results, True)
    if found:
        raise ConformanceError(
            f"With the layer and its inputs used more than once, {found}. Overwrite gradient "
            "buffers, because the tape adds up the uses, and keep values for backward in "
            "call.scratch, never on the layer."
        )


def _copied(
    graph: Graph, prefix: str, inputs: Mapping[str, str]
) -> tuple[list[Node], dict[str, str]]:
    """Return the nodes and outputs again, on `inputs`, with the same layers and parameters."""
    names: dict[Any, str] = {k: prefix + k for node in graph.nodes for k in node.outputs}
    names.update(inputs)
    nodes = [
        Node(
            prefix + node.name,
            node.layer,
            tuple(names.get(name, name) for name in node.inputs),
            tuple(names[name] for name in node.outputs),
            {
                role: attrs.evolve(use, name=names.get(use.name, use.name))
                for role, use in node.parameters.items()
            },
        )
        for node in graph.nodes
    ]
    return nodes, {prefix + key: names.get(name, name) for key, name in graph.outputs.items()}


def _against_differences(
    model: tl.Model, arrays: Arrays, results: Arrays, training: bool
) -> str | None:
    """Compare each gradient with finite differences along random directions.

    If a gradient is wrong, the message names its worst element.
    """
    value, random = _objective(model, arrays, training), np.random.default_rng(0)
    reached = {name for node in model.graph.nodes for name in node.differentiable_reads()}
    for name, array in {**arrays, **model.parameters}.items():
        gradient = results.get(gradient_label(name))
        if gradient is None or name not in reached:
            continue
        # One direction that agrees is proof enough. A second allows for a step across a kink.
        if any(
            np.isclose(
                (gradient * direction).sum(), _slope(value, array, direction), _RELATIVE, _ABSOLUTE
            )
            for direction in random.standard_normal((2, *array.shape))
        ):
            continue
        axes = np.eye(min(array.size, 256), array.size).reshape(-1, *array.shape)
        slopes = np.array([_slope(value, array, axis) for axis in axes])
        worst = int(np.abs(gradient.reshape(-1)[: len(slopes)] - slopes).argmax())
        index = [int(at) for at in np.unravel_index(worst, array.shape)]
        return (
            f"backward gives {gradient.flat[worst]:.6g} for the gradient of {name} at {index}, "
            f"but finite differences of forward give {slopes[worst]:.6g}"
        )
    return None


def _objective(model: tl.Model, arrays: Arrays, training: bool) -> Callable[[], float]:
    """Return the function whose gradient `run` computes."""
    tape = model.tape(training=training, noise=0)
    first = by_name(model, tape.forward(arrays))
    declared = any(node.layer.stochastic for node in model.graph.nodes)  # Two draws may agree.
    noisy = declared or difference(by_name(model, tape.forward(arrays)), first)
    weights = output_gradients(first)

    def value() -> float:
        chosen = model.tape(training=training, noise=0) if noisy else tape
        outputs = by_name(model, chosen.forward(arrays))
        return sum(float((outputs[name] * weight).sum()) for name, weight in weights.items())

    return value


def _slope(value: Callable[[], float], array: tl.Array, direction: tl.Array) -> float:
    original = array.copy()
    array[...] = original + _STEP * direction
    above = value()
    array[...] = original - _STEP * direction
    below = value()
    array[...] = original
    return (above - below) / (2 * _STEP)
