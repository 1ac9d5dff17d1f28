"""The graph: immutable data that names values and the nodes that compute them."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from tapeloom._base.errors import UsageError, suggest
from tapeloom._base.pickling import Picklable
from tapeloom._graph.call import Array
from tapeloom._graph.node import Node, Use
from tapeloom._graph.tensors import Input, Parameter


@attrs.frozen(eq=False)
class Graph(Picklable):
    """A directed acyclic graph. Inputs, parameters and node outputs share one set of names.

    Attributes:
        inputs: What a caller supplies.
        parameters: Each with its name.
        nodes: In an order in which they can run.
        outputs: The name of the value behind each output.
        output_batch_axes: The batch axis of each output where that is not 0.
        one_at_a_time: Whether the nodes are only right for a batch of one, so that larger
            batches must be run sample by sample.
    """

    inputs: tuple[Input, ...]
    parameters: tuple[Parameter, ...]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, str]
    output_batch_axes: Mapping[str, int] = attrs.Factory(dict)
    one_at_a_time: bool = False

    def __attrs_post_init__(self) -> None:
        sources = [s.name for s in self.inputs] + [str(s.name) for s in self.parameters]
        values = sources + [name for node in self.nodes for name in node.outputs]
        for names in ([node.name for node in self.nodes], values):
            for name, count in collections.Counter(names).items():
                if count > 1:
                    raise UsageError(
                        f"The name {name!r} is used {count} times. Rename all but one."
                    )
        known = set(sources)
        for node in self.nodes:
            if missing := set(node.reads()) - known:
                raise UsageError(f"{node} reads {sorted(missing)}, which nothing before it gives.")
            known.update(node.outputs)
        for name in self.outputs.values():
            if name not in known:
                raise UsageError(f"The graph has no value {name!r}. {suggest(name, known)}")

    def pruned(self) -> "Graph":
        """Return the graph without whatever its outputs do not depend on."""
        needed, nodes = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads())
                nodes.append(node)
        return attrs.evolve(
            self,
            inputs=tuple(source for source in self.inputs if source.name in needed),
            parameters=tuple(source for source in self.parameters if source.name in needed),
            nodes=tuple(reversed(nodes)),
        )

    def deciding_values(self) -> set[str]:
        """Return the names of the values whose contents, not just shapes, decide other shapes."""
        deciding: set[str] = set()
        for node in reversed(self.nodes):
            if deciding.intersection(node.outputs):
                deciding.update(node.reads(without=node.layer.shape_inputs))
            positions = node.layer.value_inputs
            deciding.update(name for at, name in enumerate(node.inputs) if name and at in positions)
        return deciding

    def with_gradient_scales(self) -> "Graph":
        """Return the graph with each `"1/sqrt(uses)"` worked out."""
        own = (node for node in self.nodes if " > " not in node.name)  # Not the inlined ones.
        uses = collections.Counter(name for node in own for name in node.reads())

        def settled(use: Use) -> Use:
            if isinstance(use.gradient_scale, str):
                return attrs.evolve(use, gradient_scale=1 / math.sqrt(uses[use.name] or 1))
            return use

        nodes = [
            attrs.evolve(node, parameters={k: settled(use) for k, use in node.parameters.items()})
            for node in self.nodes
        ]
        return attrs.evolve(self, nodes=tuple(nodes))

    def batch_axes(self) -> list[int | None]:
        """Return each input's batch axis: the one named "batch", or else a free first axis."""
        shapes = [source.shape or () for source in self.inputs]
        rigid = not any(shape and not isinstance(shape[0], int) for shape in shapes)
        rigid = rigid and not any("batch" in shape for shape in shapes)
        return [
            shape.index("batch")
            if "batch" in shape
            else (0 if shape and (rigid or not isinstance(shape[0], int)) else None)
            for shape in shapes
        ]

    def arrange(self, inputs: object) -> list[Any]:
        """Return a caller's array, or dict of arrays, as a list in the order of the inputs."""
        if type(inputs) is np.ndarray and len(self.inputs) == 1:
            return [inputs]
        return by_name("input", inputs, [source.name for source in self.inputs])


def by_name(
    what: str, given: object, names: Iterable[str], *, keep_mask: bool = False
) -> list[Array]:
    """Return one array for each of `names`, from a dict or, for a single name, a bare array."""
    names = list(names)
    if not isinstance(given, Mapping):
        if len(names) != 1:
            raise UsageError(f"Expected a dict with an array for each {what}: {names}.")
        given = {names[0]: given}
    known = set(names)
    for name in given:
        if name not in known:
            raise UsageError(f"There is no {what} named {name!r}. {suggest(str(name), names)}")
    if missing := [name for name in names if given.get(name) is None]:
        raise UsageError(f"No array was given for the {what} {', '.join(map(repr, missing))}.")
    return [as_array(f"The {what} {name!r}", given[name], keep_mask=keep_mask) for name in names]


def as_array(what: str, given: object, *, keep_mask: bool = False) -> Array:
    """Return `given` as a host array of real numbers, without a copy if it is one.

    With `keep_mask`, one with masked elements stays a masked array. Otherwise it is an error.
    """
    try:
        array = _masked(given) if _has_mask(given) else np.asarray(given)
        if array.dtype.kind == "O" and hasattr(given, "to_numpy"):  # pandas' nullable columns.
            array = given.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{what} should be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{what} should hold real numbers, but has dtype {array.dtype}.")
    if hasattr(array, "mask") and not keep_mask:
        raise UsageError(
            f"{what} has masked elements, which only targets may have. Fill them with "
            "array.filled(value), and leave those rows out of the loss with mask=."
        )
    return array


def _has_mask(given: object) -> bool:
    """Whether an array, or any in nested lists, has a masked element."""
    if isinstance(given, list | tuple):
        kinds = set(map(type, given))
        return not kinds <= {int, float, bool} and any(map(_has_mask, given))
    return isinstance(given, np.ndarray) and hasattr(given, "mask") and bool(np.any(given.mask))


def _masked(given: object) -> Array:
    if isinstance(given, list | tuple):
        return np.ma.stack(list(map(_masked, given)))
    return np.ma.asarray(given)
