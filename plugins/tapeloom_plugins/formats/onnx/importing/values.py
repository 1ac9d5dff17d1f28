"""What is known about each value while a graph is being built."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

import tapeloom as tl
from tapeloom.extend import Graph, Node, infer
from tapeloom_plugins.formats.onnx.importing.reading import declared_type

_TRIAL_SIZES = (8, 32, 64)
_LARGEST_FOLDED_WEIGHT = 64  # Small floats may go on to decide shapes, as in a Range.


def output_specs(node: Node, specs: Mapping[str, tl.Spec], dtype: Any) -> dict[str, tl.Spec]:
    """Return the specs of a node's outputs, with their contents too if its inputs' are known."""
    read = {name: specs[name] for name in node.reads()}
    unshaped: Any = None
    graph = Graph(tuple(tl.Input(name, unshaped) for name in read), (), (node,), {})
    found = infer(graph, read, dtype)[1]
    return {name: found[name] for name in node.outputs}


class Values:
    """The dtype and shape of each value, found by trying nodes at a few sizes of the free axes.

    Attributes:
        dtype: The model's floating-point type.
        stored: The initializers and Constant nodes, by name.
        data: The names of the values that depend on the contents of the inputs.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        inputs: Sequence[tl.Input],
        stored: dict[str, tl.Array],
        dtype: np.dtype[Any],
    ) -> None:
        self._proto, self.stored, self.dtype = proto, stored, dtype
        self.data = {source.name for source in inputs}
        self._fixed = all(isinstance(size, int) for source in inputs for size in source.shape)
        tensors = {name: _stored_spec(array) for name, array in stored.items()}
        self._trials = [
            tensors | {source.name: source.at(size, dtype) for source in inputs}
            for size in _TRIAL_SIZES[: 1 if self._fixed else None]
        ]

    def follow(self, node: Node) -> None:
        """Note a node's outputs. Raise `UsageError` if it can be seen that it will never run."""
        if self.data.intersection(node.reads(without=node.layer.shape_inputs)):
            self.data.update(node.outputs)
        deciding = [name for at, name in enumerate(node.inputs) if at in node.layer.value_inputs]
        for specs in self._trials:
            known = all(name in specs for name in node.reads())
            if known and all(specs[name].value is not None for name in deciding if name):
                # With free axes, a failure may only mean that the trial size does not suit.
                with contextlib.suppress(*() if self._fixed else (tl.UsageError,)):
                    specs.update(output_specs(node, specs, self.dtype))

    def describe(self, name: str) -> tuple[np.dtype[Any] | None, tuple[int | None, ...] | None]:
        """Return a value's dtype and shape as far as they are known, with None for free axes."""
        found = [specs[name] for specs in self._trials if name in specs]
        if len(found) >= min(2, len(self._trials)):
            axes = zip(*(spec.shape for spec in found), strict=False)
            return found[0].dtype, tuple(int(s[0]) if len(set(s)) == 1 else None for s in axes)
        if name not in self._inferred:
            return None, None
        dtype, shape = declared_type(self._inferred[name])
        return dtype, shape and tuple(size if isinstance(size, int) else None for size in shape)

    def contents(self, name: str) -> tuple[Any, ...] | None:
        """Return a value's elements if they are known, with None for those that free axes move."""
        found = [specs[name].value for specs in self._trials if name in specs]
        if len(found) < min(2, len(self._trials)) or any(value is None for value in found):
            return None
        columns = zip(*(np.ravel(np.asarray(value)).tolist() for value in found), strict=False)
        return tuple(column[0] if len(set(column)) == 1 else None for column in columns)

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        """ONNX's own inference, for values behind a run-time shape or an unknown operator."""
        try:
            graph = onnx.shape_inference.infer_shapes(self._proto, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            graph = self._proto.graph
        infos = (*graph.value_info, *graph.output)
        return {info.name: info for info in infos if info.type.tensor_type.elem_type}


def _stored_spec(array: tl.Array) -> tl.Spec:
    folded = array.dtype.kind != "f" or array.size <= _LARGEST_FOLDED_WEIGHT
    return tl.Spec(array.shape, array.dtype, array if folded else None)
