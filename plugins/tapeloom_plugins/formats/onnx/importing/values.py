"""What is known about each value while a graph is being built."""

import collections
import contextlib
import enum
import functools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

import numpy as np
import onnx
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Node, infer, sizes
from tapeloom_plugins.formats.onnx.importing.reading import declared_type
from tapeloom_plugins.formats.onnx.protos import graphs_in

_LARGEST_FOLDED_WEIGHT = 64  # Small floats may go on to decide shapes, as in a Range.


class Origin(enum.IntEnum):
    """The least certain thing that a value's contents follow from."""

    CONSTANTS = enum.auto()
    SHAPES = enum.auto()
    SWITCHES = enum.auto()
    """Inputs that hold one integer or boolean, such as a sample rate."""
    NUMBERS = enum.auto()
    """Other integer inputs, such as lengths, and inputs that hold one float."""
    COMPUTED = enum.auto()
    """Other inputs, weights or noise, of which binding can know nothing."""


def output_specs(node: Node, specs: Mapping[str, tl.Spec], dtype: DTypeLike) -> dict[str, tl.Spec]:
    """Return the specs of a node's outputs, with their contents too if its inputs' are known."""
    read = {name: specs[name] for name in node.reads()}
    graph = Graph(tuple(tl.Input(name, ()) for name in read), (), (node,), {})
    found = infer(graph, read, dtype)[1]
    return {name: found[name] for name in node.outputs}


class Values:
    """What holds of each value at every size of the free axes.

    Attributes:
        specs: Those that are known, with a `Size` wherever one follows a free axis.
        dtype: The model's floating-point type.
        stored: The initializers and Constant nodes, by name.
        data: The names of the values that depend on the contents of the inputs.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        inputs: Sequence[tl.Input],
        stored: dict[str, tl.Array],
        dtype: np.dtype[np.generic],
    ) -> None:
        self._proto, self.stored, self.dtype = proto, stored, dtype
        self.data = {source.name for source in inputs}
        self.specs: MutableMapping[str, tl.Spec] = {s.name: s.spec(dtype) for s in inputs}
        self.specs.update({name: _stored_spec(array) for name, array in stored.items()})
        self._origins = {name: _stored_origin(array) for name, array in stored.items()}
        self._origins |= {source.name: _input_origin(source) for source in inputs}

    def follow(self, node: Node, *, must_run: bool) -> None:
        """Note a node's outputs. Raise `UsageError` if it `must_run`, and plainly never can."""
        layer, read = node.layer, node.reads(without=node.layer.shape_inputs)
        if self.data.intersection(read):
            self.data.update(node.outputs)
        least = Origin.SHAPES if layer.shape_inputs else Origin.CONSTANTS
        least = Origin.COMPUTED if node.parameters or layer.stochastic else least
        self._origins |= dict.fromkeys(node.outputs, max([least, *map(self.origin, read)]))
        if not all(name in self.specs for name in node.reads()):
            return
        try:
            self.specs.update(output_specs(node, self.specs, self.dtype))
        except tl.UsageError:
            deciding = [n for at, n in enumerate(node.inputs) if n and at in layer.value_inputs]
            is_decided = all(self.specs[name].value is not None for name in deciding)
            # With free axes, binding will give the error, in the caller's own sizes.
            if must_run and is_decided and not any(self.specs[n].is_free for n in node.reads()):
                raise

    def origin(self, name: str) -> Origin:
        """Return what a value's contents follow from."""
        return self._origins.get(name, Origin.COMPUTED)

    def certain(self, name: str) -> tl.Array | None:
        """Return a value's contents, if no input that the file allows can change them."""
        spec = self.specs.get(name)
        return (
            spec.value if spec and not spec.is_free and self.origin(name) <= Origin.SHAPES else None
        )

    @contextlib.contextmanager
    def inside(self, given: Mapping[str, tl.Spec | None]) -> Iterator[None]:
        """Follow a branch or a body. `given` has what holds of its inputs at every step."""
        outer = self.specs
        self.specs = collections.ChainMap({k: spec for k, spec in given.items() if spec}, outer)
        self.data.update(given)
        try:
            yield
        finally:
            self.specs = outer

    def describe(
        self, name: str
    ) -> tuple[np.dtype[np.generic] | None, tuple[int | None, ...] | None]:
        """Return a value's dtype and shape as far as they are known, with None for free axes."""
        if spec := self.specs.get(name):
            return spec.dtype, _fixed(spec.axes)
        if name not in self._inferred:
            return None, None
        dtype, shape = declared_type(self._inferred[name])
        return dtype, None if shape is None else _fixed(shape)

    def contents(self, name: str) -> tuple[float | None, ...] | None:
        """Return a value's elements if they are known, with None for those that free axes move."""
        spec = self.specs.get(name)
        if spec is None or spec.value is None or spec.value.shape != spec.shape:
            return None
        return tuple(None if isinstance(x, sizes.Size) else x for x in spec.value.ravel().tolist())

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        """ONNX's own inference, for values behind a run-time shape or an unknown operator."""
        try:
            graph = onnx.shape_inference.infer_shapes(self._proto, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            graph = self._proto.graph
        infos = (i for g in graphs_in(graph) for i in (*g.input, *g.value_info, *g.output))
        return {info.name: info for info in infos if info.type.tensor_type.elem_type}


def _fixed(shape: Sequence[object]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _stored_origin(array: tl.Array) -> Origin:
    return Origin.COMPUTED if array.dtype.kind == "f" and array.size > 1 else Origin.CONSTANTS


def _input_origin(source: tl.Input) -> Origin:
    is_single = all(size == 1 for size in source.shape)
    if np.dtype(source.dtype or float).kind == "f":
        return Origin.NUMBERS if is_single else Origin.COMPUTED
    return Origin.SWITCHES if is_single else Origin.NUMBERS


def _stored_spec(array: tl.Array) -> tl.Spec:
    folded = array.dtype.kind != "f" or array.size <= _LARGEST_FOLDED_WEIGHT
    return tl.Spec(array.shape, array.dtype, array if folded else None)
