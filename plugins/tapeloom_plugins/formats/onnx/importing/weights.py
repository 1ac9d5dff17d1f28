"""Deciding which stored tensors are parameters, and which of those train by default.

A file does not say, so each tensor's use, name and contents have to tell.
"""

import collections
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node

_STATISTICS = ("running_mean", "running_var")
_BUFFER_NAME = re.compile(r"(mask|buffer|window|basis|running_(mean|var)|\b(mean|std|pe))$", re.I)
_MATRIX_LAYERS = (tl.layers.Conv, tl.layers.ConvTranspose, tl.layers.Dense)
_NEARLY_ONE = 0.99
_LONG_FILTER = 32
_LARGEST_WEIGHT = 1e30  # Anything larger is a mask that stands for infinity.


def can_be_parameter(array: tl.Array, dtype: np.dtype[np.generic]) -> bool:
    """Whether a tensor belongs with the model's parameters, and not in a Constant layer."""
    if array.dtype != dtype or not array.size:
        return False
    return not (array.max() > _LARGEST_WEIGHT or array.min() < -_LARGEST_WEIGHT)


def declare_parameters(
    tensors: Mapping[str, tl.Array],
    graph: Graph,
    initializers: Collection[str],
    starts: Collection[str],
) -> tuple[tl.Parameter, ...]:
    """Return a parameter for each tensor. `starts` are the values that loops' states begin with."""
    uses = _uses(graph, starts)
    statistics = _statistics(graph.nodes, tensors)
    # Exporters that keep weights as initializers use Constant nodes for buffers, such as anchors.
    constants_learn = not any("weight" in uses[name] for name in initializers)
    tables = {name for name, array in tensors.items() if _is_table(array)}
    # Where no matrix looks learned, as in a file written by hand, their contents tell nothing.
    matrices = {name for name in tensors if "matrix" in uses[name]}
    tables -= matrices if matrices <= tables else set()

    def trains(name: str, array: tl.Array) -> bool:
        found = uses[name]
        if "statistic" in found or _BUFFER_NAME.search(name):
            return False
        may_learn = constants_learn or name in initializers
        if "state" in found:  # No table starts a recurrence, so a pattern is only a first value.
            return may_learn and array.shape not in ((), (1,)) and bool(array.any())
        is_bias = "bias" in found and array.size in array.shape
        if name in tables and (name in matrices or not (is_bias or "weight" in found)):
            return False
        if "weight" in found:
            return array.ndim > 0
        return is_bias or (may_learn and bool(found & {"bias", "operand"}) and array.size > 1)

    return tuple(
        tl.Parameter(
            array.shape,
            name=name,
            trainable=name in statistics or trains(name, array),
            statistic=name in statistics,
        )
        for name, array in tensors.items()
    )


def _is_table(array: tl.Array) -> bool:
    """Whether a tensor has an exact pattern that a formula gives, and that training would break.

    One that is the same everywhere may be a gain or a bias at its first value, and is no table.
    """
    low, high, sizes = array.min(), array.max(), abs(array)
    if low == high:
        return False
    is_long = array.ndim > 2 and array.shape[-1] >= _LONG_FILTER
    return bool(
        low == 0 or high == 0  # Masks, filter banks, adjacency matrices, distance penalties.
        or sizes.max() == 1  # Cosines, windows, Fourier bases.
        or (_NEARLY_ONE < sizes.max() < 1 and sizes.min() == 0)  # Sines.
        or (array.size > 4 and np.array_equal(sizes, np.flip(sizes)))  # Symmetric filters.
        or (is_long and not array[..., [0, -1]].any())  # Wavelets.
    )  # fmt: skip


def _uses(graph: Graph, starts: Collection[str]) -> dict[str, set[str]]:
    """Return what each value is finally used as.

    A weight may be transposed or sliced on its way, so a use counts through any nodes that do not
    depend on the model's inputs.
    """
    nodes, data = graph.nodes, {source.name for source in graph.inputs}
    for node in nodes:
        if data.intersection(node.reads(without=node.layer.shape_inputs)):
            data.update(node.outputs)
    uses = collections.defaultdict(set, {name: {"state"} for name in starts})
    products = {name for node in nodes if _is_product(node, data) for name in node.outputs}
    subtractions = [node for node in nodes if isinstance(node.layer, tl.layers.Subtract)]
    centred = {node.outputs[0] for node in subtractions if _standardises(node, data)}
    for node in nodes:  # A quantized product is clipped to its range before its bias is added.
        passes_on = isinstance(node.layer, tl.layers.Clip | tl.layers.Identity)
        if passes_on and node.inputs[0] in products:
            products.update(node.outputs)
    for node in reversed(nodes):
        layer = node.layer
        later = set().union(*(uses[name] for name in node.outputs))
        for role, use in node.parameters.items():
            uses[use.name].add("statistic" if role in _STATISTICS else "weight")
            if role == "weight" and isinstance(layer, _MATRIX_LAYERS):
                uses[use.name].add("matrix")
        passing, follows_product = node.differentiable_reads(), products.intersection(node.inputs)
        # Keras multiplies by the reciprocal of the deviation.
        standardising = _standardises(node, data) or (
            isinstance(layer, tl.layers.Multiply) and centred.intersection(node.inputs)
        )
        for position, name in enumerate(node.inputs):
            if name is None or name not in passing:
                continue
            if isinstance(layer, tl.layers.Power) and position == 1:
                continue
            if node.outputs[0] not in data:
                uses[name] |= later or {"operand"}
            elif isinstance(layer, tl.layers.MatMul):
                uses[name] |= {"weight", "matrix"}
            elif standardising and name not in data:
                uses[name].add("moment")
            elif isinstance(layer, tl.Cell) and position > 1:
                uses[name].add("state")
            elif isinstance(layer, tl.layers.Add) and follows_product:
                uses[name].add("bias")
            else:
                uses[name].add("operand")
    return uses


def _is_product(node: Node, data: set[str]) -> bool:
    """Whether a node multiplies by a weight. Attention's scores do not, so they have no bias."""
    by_weight = isinstance(node.layer, tl.layers.MatMul) and not data.issuperset(node.reads())
    return by_weight or "weight" in node.parameters


def _standardises(node: Node, data: set[str]) -> bool:
    """Whether a node subtracts a stored mean, or divides by a stored deviation."""
    is_suited = isinstance(node.layer, tl.layers.Subtract | tl.layers.Divide)
    return is_suited and node.inputs[0] in data and node.inputs[1] not in data


def _statistics(nodes: Sequence[Node], tensors: Collection[str]) -> set[str]:
    """Return the running statistics that a batch norm can update: those that only it reads."""
    readers = collections.Counter(name for node in nodes for name in node.reads())
    found: set[str] = set()
    for node in nodes:
        own = [use.name for role, use in node.parameters.items() if role in _STATISTICS]
        if all(name in tensors and readers[name] == 1 for name in own):
            found.update(own)
    return found
