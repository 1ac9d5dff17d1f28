"""Large matrix products, which call the hand-written routine in place of a nest.

`product` multiplies two contiguous matrices, and its setting says which it reads transposed. `pack`
copies a matrix into the routine's panels, which repays itself if a scan uses it at every step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks import products
from tapeloom_plugins.backends.numba.blocks.compiling import linked
from tapeloom_plugins.backends.numba.blocks.emitting import INDEX
from tapeloom_plugins.backends.numba.blocks.target import PANEL
from tapeloom_plugins.backends.numba.nests.memory import Buffer, Function
from tapeloom_plugins.formulas.expressions import FLOAT, DType, Expression, make
from tapeloom_plugins.formulas.operations import reshape

_FEWEST_ROWS, _FEWEST_COLUMNS = 4, 32
_SMALLEST_MATRIX = 64 * 64  # In a step, where a smaller one stays in the first cache as it is.


class Routine(NamedTuple):
    """The word of a function's table that holds the address of a hand-written routine."""

    name: str

    @property
    def address(self) -> int:
        """Where its code is. The first use may compile it."""
        return linked(getattr(products, self.name))


def is_large(node: Expression, *, in_step: bool) -> bool:
    """Whether a node is a product with one matrix, at which the routine beats a nest."""
    if node.operation != "matmul" or node.dtype is not FLOAT:
        return False
    *stack, depth, columns = node.operands[1].shape
    found = math.prod(node.shape[:-1]), columns, depth * columns
    pairs = zip(found, (_FEWEST_ROWS, _FEWEST_COLUMNS, _SMALLEST_MATRIX * in_step), strict=True)
    return set(stack) <= {1} and all(isinstance(n, sizes.Size) or n >= low for n, low in pairs)


def as_product(
    node: Expression, operands: Sequence[Expression], precision: DType, *, packs: bool
) -> Expression:
    """Return a large `matmul` of these operands as a `product`. `packs` is for a fixed matrix."""
    left, right = (reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in operands)
    (depth, columns), panel = right.shape, 4 * PANEL // precision.itemsize
    turns_right = precision.itemsize == 4  # The routine transposes only float32.
    if packs:
        size = depth * ((columns + panel - 1) // panel * panel)
        right = make("pack", [right], (size,), FLOAT, (turns_right,))
    product = make("product", [left, right], (left.shape[0], columns), FLOAT, (True, turns_right))
    return reshape(product, node.shape)


def without_copies(node: Expression, operands: Sequence[Expression]) -> Expression:
    """Return a `product` or a `pack` that does the transposing of operands itself, where it may."""
    pairs = zip(operands, node.setting, strict=True)
    turned = tuple(may_turn and x.operation == "transpose" for x, may_turn in pairs)
    sources = (x.operands[0] if turns else x for x, turns in zip(operands, turned, strict=True))
    return make(node.operation, sources, node.shape, FLOAT, turned)


def write(function: Function, node: Expression, given: Sequence[Buffer], result: Buffer) -> None:
    """Write the call for a `product` or a `pack`. Addresses, strides and columns count floats."""
    builder, unit = function.builder, result.dtype.itemsize // 4

    def address(buffer: Buffer) -> ir.Value:
        return builder.lshr(builder.ptrtoint(buffer.pointer, INDEX), INDEX(2))

    def shape(at: int) -> tl.Shape:
        return node.operands[at].shape[:: -1 if node.setting[at] else 1]

    def matrix(at: int, last_stride: int) -> list[ir.Value]:
        x, order = node.operands[at], -1 if node.setting[at] else 1
        strides = (
            (unit * x.shape[-1], last_stride)[::order] if x.ndim == 2 else [products.PACKED] * 2
        )
        return [address(given[at]), *map(function.argument, strides)]

    if node.operation == "pack":
        name, (depth, columns) = "pack", shape(0)
        counts = [depth, unit * columns, 0, unit * columns]
        arrays = [*matrix(0, 1), address(result)]
    else:
        name, (rows, columns) = "multiply" if unit == 1 else "multiply_doubles", node.shape
        counts = [rows, unit * columns, shape(0)[1]]
        arrays = [*matrix(0, unit), *matrix(1, 1), address(result), function.argument(counts[1])]
        arrays += [INDEX(0), INDEX(0)]  # Nothing is added to it.
    arguments = [*map(function.argument, counts), *arrays]
    signature = ir.FunctionType(ir.VoidType(), [INDEX] * len(arguments))
    code = builder.inttoptr(function.argument(Routine(name)), signature.as_pointer())
    builder.call(code, arguments)
