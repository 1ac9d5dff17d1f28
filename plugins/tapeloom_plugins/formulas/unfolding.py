"""The primitives of `convolutions` as windows, products and sums, which any backend can run."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.convolutions import Slide
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import (
    Expression,
    Window,
    constant,
    in_order,
    leaf,
    replaced,
)
from tapeloom_plugins.formulas.operations import elementwise, reshape

_Key = TypeVar("_Key")


def unfolded(
    roots: Mapping[_Key, Expression], given: Collection[Expression] = ()
) -> dict[_Key, Expression]:
    """Return `roots` without `convolve`, `spread` or `window_argmax`, but in what is `given`."""
    new = {node: node for node in given}
    for node in in_order(roots.values(), given):
        operands = [new[operand] for operand in node.operands]
        if node.operation == "convolve":
            new[node] = reshape(_convolved(operands[0], operands[1], node.setting), node.shape)
        elif node.operation == "spread":
            new[node] = _spread(node, operands[0], operands[1])
        elif node.operation == "gather" and operands[1].operation == "window_argmax":
            new[node] = reshape(_largest(operands[1]), node.shape)
        else:
            new[node] = node.on(operands)
    return {key: new[root] for key, root in roots.items()}


def taps_of(x: Expression, kernel: Sequence[int], slide: Slide) -> Expression:
    """Return what each tap of each window reads, as (batch, channels, *kernel, *positions)."""
    rank, along = len(kernel), zip(kernel, slide.strides, slide.dilations, strict=True)
    for axis, (taps, stride, dilation) in enumerate(along, 2):
        x = operations.windows(x, Window(axis, (taps - 1) * dilation + 1, stride))
        x = operations.cut(x, x.ndim - 1, slice(None, None, dilation))
    return operations.transpose(x, [0, 1, *range(2 + rank, x.ndim), *range(2, 2 + rank)])


def _convolved(x: Expression, weight: Expression, slide: Slide) -> Expression:
    """Return the responses, as (batch, groups, filters, positions)."""
    (filters, _, *kernel), depth = weight.shape, math.prod(weight.shape[1:])
    taps = taps_of(x, kernel, slide)
    columns = reshape(taps, (x.shape[0], slide.groups, depth, math.prod(taps.shape[x.ndim :])))
    return operations.matmul(
        reshape(weight, (slide.groups, filters // slide.groups, depth)), columns
    )


def _spread(node: Expression, results: Expression, weight: Expression) -> Expression:
    covered, filters = (
        leaf("covered", node.shape, node.dtype),
        leaf("filters", weight.shape, weight.dtype),
    )
    responses = _convolved(covered, filters, node.setting)
    seed = leaf("results", responses.shape, responses.dtype)
    (adjoint,) = gradients([(responses, seed)], [covered], finite=True)
    return replaced([adjoint], {seed: reshape(results, seed.shape), filters: weight})[0]


def _largest(places: Expression) -> Expression:
    """Return the elements that a `window_argmax` names, so that only they get a gradient."""
    count = math.prod(places.setting.kernel)
    taps = taps_of(places.operands[0], places.setting.kernel, places.setting)
    taps = reshape(taps, (*places.shape[:2], count, math.prod(places.shape[2:])))
    numbers = reshape(operations.arange(count), (count, 1))
    is_winner = elementwise("equal", operations.reduce("argmax", taps, [2]), numbers)
    return operations.reduce("sum", elementwise("where", is_winner, taps, constant(0.0)), [2])
