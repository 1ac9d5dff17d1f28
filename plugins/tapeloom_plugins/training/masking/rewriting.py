"""Rewriting a graph so that what is left out of a batch has no effect on the rest.

Inputs are replaced where nothing reads them, so that NaN, an id out of range or a huge number there
reaches no gradient and no scale of mixed precision. Batch norms are told which elements count.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.training.masking.flags import Flags, Helpers
from tapeloom_plugins.training.masking.following import Follower, Found, padding_of


def leave_out(
    graph: Graph,
    find_specs: Callable[[], Mapping[str, tl.Spec]],
    scored: Sequence[tuple[str, str, Sequence[str]]],
    statistics: Collection[str],
    *,
    gradients: bool,
    stateful: Collection[str] = (),
) -> Graph:
    """Return the rewritten graph. Values that count stay as they were, but for batch statistics.

    Args:
        graph: A model's, or a trainer's.
        find_specs: Gives each value's spec. The result holds at those sizes, which may be free.
        scored: For each value that is wanted: the node of its loss if it has one, its name, and
            the weights and masks that say where.
        statistics: The running statistics that are updated.
        gradients: Whether a backward pass follows. If not, floats can do no harm.
        stateful: The nodes that carry state on to the next batch.
    """
    limits = {name for *_, weightings in scored for name in weightings}
    limits |= {name for n in graph.nodes for at in (0, 1) for name in padding_of(n, at) if name}
    if not limits:
        return graph
    specs = find_specs()
    follower, ends = Follower(graph, specs), Found()
    helpers, batch_axis = follower.helpers, max(graph.output_batch_axes.values(), default=0)
    produced, by_name = follower.produced(), {node.name: node for node in graph.nodes}
    for label, value, weightings in scored:
        fitting = [k for k in weightings if specs[k].shape == specs[value].shape[: specs[k].ndim]]
        each = (helpers.of_array(k, specs[k].shape, batch_axis) for k in fitting if specs[k].ndim)
        flags = functools.reduce(helpers.both, each, None)
        if label and (steps := produced.get(value)):
            masked = _masked_by(steps, helpers, by_name, label, value, specs)
            by_name, flags = by_name | masked, helpers.both(flags, steps if masked else None)
        ends[value] = helpers.either(ends.get(value, flags), flags, value)
    unmasked = (k for k, flags in ends.items() if not flags and specs[k].ndim > batch_axis)
    ends |= {value: helpers.every_row(value, batch_axis) for value in unmasked}

    # What the flags are computed from comes first, and stays as it is.
    early = attrs.evolve(graph, outputs={name: name for name in limits}).pruned().nodes
    early_names = {node.name for node in early}
    later = [node for node in by_name.values() if node.name not in early_names]
    counted, real = (follower.counted(ends), follower.real()) if statistics else ({}, {})
    limits_of = {  # The inputs of batch norms, whose statistics read whatever these leave in.
        x: (helpers.firm(counted.get(x)), real.get(x))
        for x in (str(node.inputs[0]) for node in later if _takes_statistics(node, statistics))
    }
    for x, pair in limits_of.items():
        flags = helpers.both(*pair)
        ends[x] = helpers.either(ends.get(x, flags), flags, x)
    read, safe = follower.read(ends, stateful), dict[str | None, str]()
    exposed = {  # A layer that is told of the padding keeps it out by itself.
        name for n in later for at, name in enumerate(n.inputs) if not any(padding_of(n, at))
    }
    if any(weightings for *_, weightings in scored):
        exposed.update(name for node in later for name in node.inputs)
    exposed -= graph.deciding_values()
    for name in (source.name for source in graph.inputs if source.name in exposed):
        flags = helpers.firm(read.get(name))
        if flags and specs[name].dtype.kind in ("iuf" if gradients else "iu"):
            safe[name] = _made_safe(helpers, name, specs[name], flags)

    nodes = list(early)
    for node in later:
        unread = (*node.layer.shape_inputs, *node.layer.padding_inputs)
        inputs = [k if at in unread else safe.get(k, k) for at, k in enumerate(node.inputs)]
        if _takes_statistics(node, statistics):
            x = str(node.inputs[0])
            limiting = filter(None, limits_of[x])
            masks = [*inputs[1:], *(helpers.over(each, x, specs[x].shape) for each in limiting)]
            if given := list(filter(None, masks)):
                inputs[1:] = [functools.reduce(functools.partial(_both, helpers), given)]
        nodes += helpers.with_needs(attrs.evolve(node, inputs=tuple(inputs)))
    try:
        return attrs.evolve(graph, nodes=tuple(nodes))
    except tl.UsageError as error:
        raise tl.UsageError(
            "A batch norm comes before a change in the number of steps, and the lengths after it, "
            "so its padding cannot be found at every size. Give time a fixed size in the Input."
        ) from error


def _masked_by(
    steps: Flags,
    helpers: Helpers,
    nodes: Mapping[str, Node],
    label: str,
    value: str,
    specs: Mapping[str, tl.Spec],
) -> dict[str, Node]:
    """Return the nodes of the loss `label` with `steps` in their mask, if it scores each step."""
    loss, shape = nodes[label], specs[value].shape[:2]
    if {span.axis: span.size for span in steps.spans} != dict(enumerate(shape)):
        return {}
    try:
        loss.layer.output(*(specs.get(str(k)) for k in loss.inputs[:2]), None, tl.Spec(shape, bool))
    except tl.UsageError:
        return {}
    mask = within = helpers.over(steps, value, shape)
    if (given := specs.get(str(loss.inputs[3]))) is not None:
        flags = helpers.of_array(str(loss.inputs[3]), given.shape, 0)
        mask = helpers.joined(tl.layers.Multiply(), flags, helpers.of_array(within, shape, 0))
    readers = (nodes.get(label + part) for part in ("", ".prediction", ".target"))
    masked = {n.name: attrs.evolve(n, inputs=(*n.inputs[:3], mask)) for n in readers if n}
    if marker := nodes.get(f"steps in the {label}"):
        masked[marker.name] = attrs.evolve(marker, layer=tl.layers.Identity(), inputs=(within,))
    return masked


def _takes_statistics(node: Node, statistics: Collection[str]) -> bool:
    is_norm = type(node.layer).forward is tl.layers.BatchNorm.forward
    return is_norm and any(use.name in statistics for use in node.parameters.values())


def _both(helpers: Helpers, first: str, second: str) -> str:
    return helpers.add(tl.layers.And(), first, second)


def _made_safe(helpers: Helpers, name: str, spec: tl.Spec, flags: Flags) -> str:
    """Return an input with the largest of its values that are read in place of those that are not.

    Zeros would not do: the model may take a logarithm, and NaN times a gradient of 0 is NaN.
    """
    add, layers = helpers.add, tl.layers
    is_read, axes = helpers.over(flags, name, spec.shape), {span.axis for span in flags.spans}
    dtype = spec.dtype if spec.dtype.kind == "f" else np.dtype(np.int64)
    if dtype != spec.dtype:  # ONNX has few operators for the other integers.
        name = add(layers.Cast("int64"), name)
    lowest = -np.inf if spec.dtype.kind == "f" else np.iinfo(np.int64).min
    floor, one = (helpers.constant(np.array(number, dtype)) for number in (lowest, 1))
    known = add(layers.Where(), is_read, name, floor)
    largest = add(layers.ReduceMax(tuple(sorted(axes)), keepdims=True), known)
    filling = add(layers.Where(), add(layers.Equal(), largest, floor), one, largest)
    safe = add(layers.Where(), is_read, name, filling)
    return safe if dtype == spec.dtype else add(layers.Cast(spec.dtype.name), safe)  # type: ignore[arg-type]
