"""Finding the float operators that a graph's integer ones stand for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tapeloom.extend import Names
from tapeloom_plugins.formats.onnx.protos import replace
from tapeloom_plugins.formats.onnx.quantized.grids import Grid

# Those that move, choose or blend elements of their first input, which commutes with a scale.
_MOVING = {"Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "Transpose"}
_MOVING |= {"Resize", "Squeeze", "Unsqueeze"}
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
# The position of each operand, which its scale and zero point follow, and of the result's scale.
_INTEGER_OPERATORS = {
    **{f"QLinear{name}": ((0, 3), 6) for name in ("Add", "Conv", "MatMul", "Mul")},
    **{f"QLinear{name}": ((0,), 3) for name in _UNARY},
    "QGemm": ((0, 3), 7),
}
_BIASES = {"QLinearConv": 8, "QGemm": 6}
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError)


class Rewrite:
    """The float operators that can take the place of one graph's integer ones.

    It works back from each node that turns integers into floats. The integer nodes are left
    without readers, and go when the graph is pruned.

    Attributes:
        replaced: The nodes to put in place of the one at each position.
        is_calibrated: Whether any value between operators has a fixed range.
    """

    def __init__(
        self,
        graph: onnx.GraphProto,
        stored: dict[str, TensorProto],
        names: Names,
        weight: Callable[[str, TensorProto, Grid], str],
    ) -> None:
        self._graph, self._stored, self._names, self._weight = graph, stored, names, weight
        self.is_calibrated = False
        self._makers = {name: node for node in graph.node for name in node.output}
        self._floats: dict[str, list[tuple[Grid, str]]] = {}
        self.replaced: dict[int, list[NodeProto]] = {}
        for position, node in enumerate(graph.node):
            self._added: list[NodeProto] = []
            try:
                last = self._float_form(node)
            except _MALFORMED:
                last = None
            if last is not None:
                replace(last.output, list(node.output))
                last.name = node.name
            if last is not None or self._added:
                self.replaced[position] = [*self._added, node if last is None else last]

    def apply(self) -> None:
        """Change the graph."""
        nodes = [self.replaced.get(at, [node]) for at, node in enumerate(self._graph.node)]
        replace(self._graph.node, [node for group in nodes for node in group])

    def _float_form(self, node: NodeProto) -> NodeProto | None:
        """Return the node that can give the float results of `node`."""
        given = node.input
        if node.op_type == "DequantizeLinear" and given[1] in self._stored:
            found = self._stood_for(given[0], self._grid(node, 1))
            return _node("Identity", [found]) if found else None
        if node.op_type == "DynamicQuantizeLSTM":  # Its matrices are stored transposed.
            matrices = [self._float(given[n], self._grid(node, 6 + 2 * n, 0, 2)) for n in (1, 2)]
            turned = [self._add(_node("Transpose", [m], perm=(0, 2, 1)), m) for m in matrices]
            return _node("LSTM", [given[0], *turned, *given[3:8]], node)
        if node.op_type == "QGemm" and len(given) < 8:
            return self._operator(node)
        return self._dynamic_product(node) if node.op_type == "Mul" else None

    def _dynamic_product(self, node: NodeProto) -> NodeProto | None:
        """Match Cast(the integer product of x and a weight) · (x's scale · the weight's)."""
        for first, second in (node.input, node.input[::-1]):
            cast, scales = self._maker(first, "Cast"), self._maker(second, "Mul")
            product = cast and self._maker(cast.input[0], "MatMulInteger", "ConvInteger")
            if not (scales and product):
                continue
            kind, (x, weight) = product.op_type.removesuffix("Integer"), product.input[:2]
            x_zero, weight_zero = [*product.input[2:], "", ""][:2]
            x_scale, weight_scale = scales.input
            if source := self._maker(x, "DynamicQuantizeLinear"):
                x_scale, weight_scale = sorted(scales.input, key=self._stored.__contains__)
                if [x, x_scale, x_zero] != list(source.output):
                    return None
                x = source.input[0]
            else:  # Such as rows of a quantized table.
                x = self._float(x, self._named_grid(x_scale, x_zero, -2))
            grid = self._named_grid(weight_scale, weight_zero, 0 if kind == "Conv" else -1)
            return _node(kind, [x, self._float(weight, grid)], product)
        return None

    def _float(self, name: str, grid: Grid) -> str:
        """Return the floats for some integers, which may be ones that are given at run time."""
        if found := self._stood_for(name, grid):
            return found
        names = {id(tensor): key for key, tensor in self._stored.items()}
        settings = [names[id(tensor)] for tensor in grid[:2] if tensor is not None]
        return self._add(_node("DequantizeLinear", [name, *settings], axis=grid.axes[0]), name)

    def _stood_for(self, name: str, grid: Grid) -> str | None:
        """Return the floats that some integers stand for, if they can be had without those."""
        for its_grid, found in self._floats.get(name, ()):
            if grid.equals(its_grid):
                return found
        if new := self._trace(name, grid):
            self._floats.setdefault(name, []).append((grid, new))
        return new

    def _trace(self, name: str, grid: Grid) -> str | None:
        if (tensor := self._stored.get(name)) is not None:
            fits = grid.zero is None or grid.zero.data_type == tensor.data_type
            return self._weight(name, tensor, grid) if fits else None
        if (node := self._makers.get(name)) is None or name != node.output[0]:
            return None
        kind, given = node.op_type, node.input
        if kind == "Cast" and grid.zero and _attribute(node, "to") == grid.zero.data_type:
            return self._stood_for(given[0], grid)
        if kind in _MOVING and grid.is_uniform:
            inner = self._stood_for(given[0], grid)
            return inner and self._add(_node(kind, [inner, *given[1:]], node), name)
        if kind == "QuantizeLinear" and grid.equals(self._grid(node, 1)):
            if _attribute(node, "output_dtype") and grid.zero is None:
                return None
            if given[0] in self._stored:
                return self._weight(given[0], self._stored[given[0]], grid)
            return self._clipped(given[0], grid, name) if grid.is_uniform else None
        at = 0 if kind == "QLinearConcat" else _INTEGER_OPERATORS.get(kind, ((), None))[1]
        if at is not None and grid.equals(self._grid(node, at)):
            return self._clipped(self._add(self._operator(node), name), grid, name)
        return None

    def _operator(self, node: NodeProto) -> NodeProto:
        """Return the float form of an operator whose operands each have a scale."""
        kind, given = node.op_type.removeprefix("QLinear").removeprefix("Q"), node.input
        starts = (
            range(2, len(given), 3) if kind == "Concat" else _INTEGER_OPERATORS[node.op_type][0]
        )
        channels = 0 if kind == "Conv" or _attribute(node, "transB") else -1
        grids = [self._grid(node, start + 1, channels) for start in starts]
        inputs = [self._float(given[at], grid) for at, grid in zip(starts, grids, strict=True)]
        if bias := "".join(given[_BIASES.get(node.op_type, len(given)) :][:1]):
            scale = (
                numpy_helper.to_array(grids[0].scale)
                * numpy_helper.to_array(grids[1].scale)
                * _attribute(node, "alpha", 1)
            )
            grid = Grid(numpy_helper.from_array(np.asarray(scale)), None, (-1,))
            inputs.append(self._float(bias, grid))
        if _attribute(node, "channels_last"):
            raise ValueError("the float operator has its channels first")
        return _node(kind, inputs, node)

    def _clipped(self, value: str, grid: Grid, name: str) -> str:
        self.is_calibrated = True
        low, high = grid.numbers(np.array(grid.limits())).tolist()
        return self._add(_node("Clip", [value], min=low, max=high), name)

    def _grid(self, node: NodeProto, at: int, *axes: int) -> Grid:
        """Return the grid whose scale is a node's input number `at`."""
        scale, zero = [*node.input[at:], ""][:2]
        grid = self._named_grid(scale, zero, *axes or [_attribute(node, "axis", 1)])
        return grid._replace(block=_attribute(node, "block_size", 0))

    def _named_grid(self, scale: str, zero: str, *axes: int) -> Grid:
        return Grid(self._stored[scale], self._stored[zero] if zero else None, axes)

    def _maker(self, name: str, *kinds: str) -> NodeProto | None:
        node = self._makers.get(name)
        return node if node is not None and node.op_type in kinds else None

    def _add(self, node: NodeProto, like: str) -> str:
        node.name = self._names.fresh(f"{like.removesuffix('_quantized')}.{node.op_type}")
        node.output.append(node.name)
        self._added.append(node)
        return node.name


def _node(kind: str, inputs: Sequence[str], like: NodeProto | None = None, **own: Any) -> NodeProto:
    """Return a node without outputs, with its `own` attributes and those of `like`."""
    node = helper.make_node(kind, inputs, [], **own)
    if like is not None:
        node.attribute.extend(a for a in like.attribute if a.name not in ("channels_last", "opset"))
    return node


def _attribute(node: NodeProto, name: str, default: object = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)
