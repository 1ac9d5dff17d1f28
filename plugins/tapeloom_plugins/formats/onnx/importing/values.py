"""What is known about each value while a graph is being built."""

import collections
import contextlib
import enum
import functools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx

import tapeloom as tl
from tapeloom.extend import Graph, Node, infer
from tapeloom_plugins.formats.onnx.importing.reading import declared_type, graphs_in

_TRIAL_SIZES = (8, 32, 64)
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
        self._origins = {name: _stored_origin(array) for name, array in stored.items()}
        self._origins |= {source.name: _input_origin(source) for source in inputs}
        self._trials: list[MutableMapping[str, tl.Spec]] = [
            tensors | {source.name: source.at(size, dtype) for source in inputs}
            for size in _TRIAL_SIZES[: 1 if self._fixed else None]
        ]

    def follow(self, node: Node, *, must_run: bool = False) -> None:
        """Note a node's outputs. Raise `UsageError` if it can be seen that it will never run.

        `must_run` says that a failure at a trial size would be one at any size.
        """
        layer, read = node.layer, node.reads(without=node.layer.shape_inputs)
        if self.data.intersection(read):
            self.data.update(node.outputs)
        least = Origin.SHAPES if layer.shape_inputs else Origin.CONSTANTS
        least = Origin.COMPUTED if node.parameters or layer.stochastic else least
        self._origins |= dict.fromkeys(node.outputs, max([least, *map(self.origin, read)]))
        deciding = [name for at, name in enumerate(node.inputs) if at in node.layer.value_inputs]
        for specs in self._trials:
            if all(name in specs for name in node.reads()):
                # With free axes, a failure may only mean that the trial size does not suit.
                is_decided = all(specs[name].value is not None for name in deciding if name)
                is_certain = is_decided and (self._fixed or must_run)
                with contextlib.suppress(*() if is_certain else (tl.UsageError,)):
                    specs.update(output_specs(node, specs, self.dtype))

    def origin(self, name: str) -> Origin:
        """Return what a value's contents follow from."""
        return self._origins.get(name, Origin.COMPUTED)

    def certain(self, name: str) -> tl.Array | None:
        """Return a value's contents, if no input that the file allows can change them."""
        is_certain = self.origin(name) <= (Origin.SHAPES if self._fixed else Origin.CONSTANTS)
        return spec.value if is_certain and (spec := self._trials[0].get(name)) else None

    def tried(self, name: str) -> list[tl.Spec | None]:
        """Return a value's spec in each trial of a loop's body, or None where it is not known."""
        return [specs.get(name) for specs in self._repeated_trials()]

    def _repeated_trials(self) -> list[MutableMapping[str, tl.Spec]]:
        """Return several trials even if the sizes are fixed, so that a loop's steps can differ."""
        return self._trials * (len(_TRIAL_SIZES) // len(self._trials))

    @contextlib.contextmanager
    def inside(self, given: Mapping[str, Sequence[tl.Spec | None]]) -> Iterator[None]:
        """Follow a branch or a body, which need not run. `given` has its inputs, as in `tried`."""
        before = self._trials, self._fixed
        trials = self._repeated_trials() if given else self._trials
        self._fixed, self._trials = False, []
        for at, outer in enumerate(trials):
            own = {name: spec for name, specs in given.items() if (spec := specs[at]) is not None}
            self._trials.append(collections.ChainMap(own, outer))
        self.data.update(given)
        try:
            yield
        finally:
            self._trials, self._fixed = before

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
        infos = (i for g in graphs_in(graph) for i in (*g.input, *g.value_info, *g.output))
        return {info.name: info for info in infos if info.type.tensor_type.elem_type}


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
