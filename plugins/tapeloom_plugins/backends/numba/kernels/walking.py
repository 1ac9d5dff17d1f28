"""The routine of an element-wise formula: one walk for its value, and one for each gradient.

Its code is the same at every shape and for any broadcasting, so a new size compiles nothing.
"""

import functools
from collections.abc import Mapping

import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.programs import Program, in_turn
from tapeloom_plugins.backends.numba.blocks.vectors import Vector
from tapeloom_plugins.backends.numba.blocks.walks import MOST_SOURCES, walk
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.kernels.base import check_instructions
from tapeloom_plugins.formulas.activations import evaluate
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import FLOAT, Expression, in_order, leaf, make
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.operations import ELEMENTWISE


class WalkRoutine:
    """A formula with one output, whose few leaves broadcast to it."""

    def __init__(self, formula: Formula, threads: int) -> None:
        ((self._output, root),) = formula.outputs.items()
        self._leaves, self._wanted, self._threads = tuple(formula.leaves), formula.wanted, threads
        value, shapes = _without_shapes(root), [each.shape for each in formula.leaves.values()]
        if not 0 < len(shapes) <= MOST_SOURCES - bool(formula.wanted):
            raise UncompilableError("it has too many inputs for a walk")
        if np.broadcast_shapes(*shapes) != root.shape or set(formula.wanted) - set(self._leaves):
            raise UncompilableError("its output is not the broadcast of its inputs")
        self._value, *self._gradients = _for_one_element(value, formula.wanted)

    def scratch(self) -> dict[str, tl.Scratch]:
        return {}

    def prepare(self, call: tl.Call, arrays: Mapping[str, tl.Array]) -> Passes:
        sources, threads = [arrays[name] for name in self._leaves], self._threads
        output, backward = arrays[self._output], list[Program]()
        for name, gradient in zip(self._wanted, self._gradients, strict=True):
            given, names = [*sources, call.output_gradient], (*self._leaves, "error")
            backward += walk(
                arrays[gradient_name(name)], _computed, given, gradient, names, threads=threads
            )
        forward = walk(output, _computed, sources, self._value, self._leaves, threads=threads)
        return in_turn(forward), in_turn(backward)


def _without_shapes(root: Expression) -> Expression:
    new: dict[Expression, Expression] = {}
    for node in in_order([root]):
        is_given = (node.operation == "leaf" and node.dtype is FLOAT) or node.number is not None
        if not is_given and node.operation not in (*ELEMENTWISE, "broadcast"):
            raise UncompilableError("it is not element-wise")
        operands = [new[operand] for operand in node.operands]
        plain = make(node.operation, operands, (), node.dtype, node.setting)
        new[node] = operands[0] if node.operation == "broadcast" else plain
    return new[root]


@functools.lru_cache(256)
def _for_one_element(value: Expression, wanted: tuple[str, ...]) -> list[Expression]:
    results = [value, *gradients([(value, leaf("error", ()))], [leaf(k, ()) for k in wanted])]
    check_instructions(results)
    return results


def _computed(result: Expression, names: tuple[str, ...], *values: Vector) -> object:
    return evaluate(in_order([result]), np, **dict(zip(names, values, strict=True)))
