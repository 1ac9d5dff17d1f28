"""Weights that a file stores as its operators take them, and the way back to the parameters.

An LSTM takes its gates in another order than ours, and a MatMul takes a transposed matrix. Tools
such as quantizers look only for weights that an operator reads directly, so an export stores those
rearranged. Its metadata lists the operators that did the rearranging, and reading puts them back.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

import tapeloom as tl
from tapeloom_plugins.formats.onnx.protos import names_in, read_note, replace

KEY = "tapeloom.layouts"
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)


def _sliced(
    x: tl.Array,
    starts: tl.Array,
    ends: tl.Array,
    axes: tl.Array | None = None,
    steps: tl.Array | None = None,
) -> tl.Array:
    index = [slice(None)] * x.ndim
    for at, bounds in enumerate(zip(starts, ends, strict=True)):
        index[at if axes is None else axes[at]] = slice(*bounds, 1 if steps is None else steps[at])
    return x[tuple(index)]


def _reshaped(x: tl.Array, shape: tl.Array, allowzero: int = 0) -> tl.Array:
    return x.reshape([size if size or allowzero else x.shape[at] for at, size in enumerate(shape)])


def _split(
    x: tl.Array, sizes: ArrayLike | None = None, axis: int = 0, num_outputs: int = 1
) -> list[tl.Array]:
    if sizes is None:
        sizes = [math.ceil(x.shape[axis] / num_outputs)] * min(num_outputs, x.shape[axis])
    return np.split(x, np.cumsum(sizes)[:-1], axis)


REARRANGING: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Identity": lambda x: x,
    "Reshape": _reshaped,
    "Slice": _sliced,
    "Split": _split,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}
"""The operators that only move elements. All but Concat move those of their first input alone."""


class Rearrangement(NamedTuple):
    """A rearranging operator. Each of its `inputs` is a name, or else a list of integers."""

    operator: str
    inputs: list[Any]
    outputs: list[str]
    attributes: dict[str, Any]

    def run(self, values: Mapping[str, tl.Array]) -> dict[str, tl.Array]:
        """Return the outputs by name."""
        given = [values[each] if isinstance(each, str) else each for each in self.inputs]
        results = REARRANGING[self.operator](*given, **self.attributes)
        return dict(
            zip(self.outputs, results if self.operator == "Split" else [results], strict=True)
        )


class Layout(NamedTuple):
    """How some stored tensors follow from some parameters, whose every element they hold once."""

    shapes: dict[str, list[int]]
    steps: list[Rearrangement]
    stored: list[str]

    def arrange(self, parameters: Mapping[str, tl.Array]) -> dict[str, tl.Array]:
        """Return the stored tensors."""
        values = {name: parameters[name] for name in self.shapes}
        total = sum(array.size for array in values.values())
        for step in self.steps:
            if sum(values[each].size for each in step.inputs if isinstance(each, str)) > total:
                raise ValueError("a step repeats elements")
            values |= step.run(values)
        return {name: values[name] for name in self.stored}

    def recover(self, stored: Mapping[str, tl.Array]) -> dict[str, tl.Array]:
        """Undo `arrange`. Raise `ValueError` unless that is all that it takes."""
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        if min(sizes) < 0 or sum(sizes) != sum(stored[name].size for name in self.stored):
            raise ValueError("the sizes differ")

        def parts(flat: tl.Array) -> dict[str, tl.Array]:
            pieces = zip(self.shapes.items(), np.split(flat, np.cumsum(sizes)[:-1]), strict=True)
            return {name: piece.reshape(shape) for (name, shape), piece in pieces}

        (dtype,) = {stored[name].dtype for name in self.stored}
        flat, filled = np.empty(sum(sizes), dtype), np.zeros(sum(sizes), bool)
        for name, places in self.arrange(parts(np.arange(len(flat), dtype="int32"))).items():
            if places.shape != stored[name].shape:
                raise ValueError("the shapes differ")
            flat[places], filled[places] = stored[name], True
        if not filled.all():
            raise ValueError("some elements are not stored")
        return parts(flat)


class StoredLayouts:
    """The parameters behind a file's rearranged tensors.

    Other tools keep the metadata while they change the graph. A layout that no longer fits is
    ignored, and its tensors are then weights like any others.

    Attributes:
        parameters: New tensors by name, which are not part of the file.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._graph = proto.graph
        self._tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._layouts: list[Layout] = []
        self.parameters: dict[str, onnx.TensorProto] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._read(read_note(proto, KEY, list))

    def _read(self, listed: list[Any]) -> None:
        taken = names_in(self._graph)
        free = self._tensors.keys() - {value.name for value in self._graph.input}
        for saved in listed:
            with contextlib.suppress(*_MISFITS):
                layout = Layout(
                    saved["shapes"], [Rearrangement(*s) for s in saved["steps"]], saved["stored"]
                )
                nodes = [node for step in layout.steps for node in _nodes(step)]
                made = [*layout.shapes, *(name for node in nodes for name in node.output)]
                if len(set(made)) == len(made) and taken & set(made) == set(layout.stored) <= free:
                    stored = {k: numpy_helper.to_array(self._tensors[k]) for k in layout.stored}
                    for name, array in layout.recover(stored).items():
                        self.parameters[name] = numpy_helper.from_array(array, name)
                    self._layouts.append(layout)
                    self._nodes += nodes
                    taken.update(made)
                    free.difference_update(layout.stored)

    def restore(self) -> None:
        """Change the graph so that it stores the parameters, and rearranges them when it runs."""
        graph, stored = self._graph, {name for each in self._layouts for name in each.stored}
        if not stored:
            return
        first = {each.stored[0]: each.shapes for each in self._layouts}
        tensors = []
        for tensor in graph.initializer:
            tensors += [self.parameters[name] for name in first.get(tensor.name, ())]
            tensors += [tensor] * (tensor.name not in stored)
        replace(graph.initializer, tensors)
        replace(graph.node, [*self._nodes, *graph.node])

    def store(self) -> None:
        """Put what `parameters` now hold into the file's own tensors."""
        arrays = {name: numpy_helper.to_array(tensor) for name, tensor in self.parameters.items()}
        for layout in self._layouts:
            for name, array in layout.arrange(arrays).items():
                if array.tobytes() != numpy_helper.to_array(self._tensors[name]).tobytes():
                    self._tensors[name].CopyFrom(numpy_helper.from_array(array, name))


def _nodes(step: Rearrangement) -> Iterator[onnx.NodeProto]:
    inputs = list(step.inputs)
    for at, given in enumerate(inputs):
        if not isinstance(given, str):
            inputs[at] = name = f"{step.outputs[0]}/{at}"
            value = numpy_helper.from_array(np.array(given, "int64"))
            yield helper.make_node("Constant", [], [name], name, value=value)
    yield helper.make_node(step.operator, inputs, step.outputs, step.outputs[0], **step.attributes)
