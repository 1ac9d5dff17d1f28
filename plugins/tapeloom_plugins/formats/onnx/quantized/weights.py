"""The float32 weights of a quantized file, and the way back to its integers."""

import warnings
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, numpy_helper

import tapeloom as tl
from tapeloom.extend import Names
from tapeloom_plugins.formats.onnx.importing.scopes import scopes
from tapeloom_plugins.formats.onnx.protos import bodies_in, names_in, prune, stored_in
from tapeloom_plugins.formats.onnx.quantized.grids import Grid, is_symmetric, quantize
from tapeloom_plugins.formats.onnx.quantized.rewriting import Rewrite

_EXPORT = (
    "To keep trained weights, export a new graph (tapeloom.save(model, 'new.onnx'), `tapeloom "
    "convert` without --into, or `tapeloom finetune --export`) and quantize that."
)


class QuantizedWeights:
    """The float32 weights behind a file's integers.

    Whatever fits no known pattern is left as it is, for the importer to convert or refuse.

    Attributes:
        parameters: New tensors by name, which are not part of the file.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.parameters: dict[str, TensorProto] = {}
        self._sources: dict[str, tuple[TensorProto, Grid]] = {}
        self._names = Names(names_in(proto.graph))
        self._names.taken.update(n for _, renamed in scopes(proto.graph) for n in renamed.values())
        self._graph = proto.graph
        self._rewrites = [each for each in self._scopes(proto.graph, {}) if each.replaced]
        self._is_calibrated = any(each.is_calibrated for each in self._rewrites)

    def _scopes(self, graph: GraphProto, outer: dict[str, TensorProto]) -> Iterator[Rewrite]:
        """Yield a rewrite of each graph, the innermost first."""
        stored = outer | {k: t for k, t in stored_in(graph).items() if isinstance(t, TensorProto)}
        for body in (body for node in graph.node for body in bodies_in(node)):
            yield from self._scopes(body, stored)
        yield Rewrite(graph, stored, self._names, self._weight)

    def _weight(self, name: str, tensor: TensorProto, grid: Grid) -> str:
        """Return the name of the float32 form of a stored tensor."""
        for known, (source, its_grid) in self._sources.items():
            if source is tensor and grid.equals(its_grid):
                return known
        name = self._names.fresh(name.removesuffix("_quantized"))
        self.parameters[name] = numpy_helper.from_array(grid.dequantized(tensor), name)
        self._sources[name] = tensor, grid
        return name

    def restore(self) -> None:
        """Change the graph so that it stores the parameters and computes with floats."""
        if not self._rewrites:
            return
        graph = self._graph
        for rewrite in self._rewrites:
            rewrite.apply()
        graph.initializer.extend(self.parameters.values())
        prune(graph)
        warnings.warn(
            f"This file is quantized. Its {len(self.parameters)} quantized weights are read as "
            "float32, and values between its operators are not rounded, so results can differ "
            "slightly from the file's. "
            + (_EXPORT if self._is_calibrated else "Write-back quantizes the weights again."),
            tl.TapeloomWarning,
            stacklevel=2,
        )

    def store(self) -> None:
        """Quantize those `parameters` that have changed into the file's own tensors."""
        for name, (tensor, grid) in self._sources.items():
            values = numpy_helper.to_array(self.parameters[name])
            if np.array_equal(values, grid.dequantized(tensor)):
                continue
            if reason := self._obstacle(name, values):
                raise tl.UsageError(f"{name!r} cannot be quantized again: {reason}. {_EXPORT}")
            quantize(values, tensor, grid)

    def _obstacle(self, name: str, values: tl.Array) -> str | None:
        tensor, grid = self._sources[name]
        others = [t for key, (q, g) in self._sources.items() if key != name for t in (q, *g[:2])]
        if self._is_calibrated:
            return "the file's ranges were calibrated for the old weights"
        if tensor.data_type not in (TensorProto.INT8, TensorProto.UINT8) or grid.block:
            return "it is not stored in 8 bits with a scale for the whole or for each channel"
        if grid.zero is None and tensor.data_type == TensorProto.UINT8:
            return "it is unsigned and has no zero point"
        own = (tensor, grid.scale) if is_symmetric(tensor, grid) else (tensor, *grid[:2])
        if any(mine is other for mine in own for other in others):
            return "it shares its integers, scale or zero point with another weight"
        return None if np.isfinite(values).all() else "it is not finite"
