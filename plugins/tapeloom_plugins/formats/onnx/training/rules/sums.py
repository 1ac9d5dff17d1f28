"""Gradients of reductions, softmax, layer norm and matrix products."""

from tapeloom_plugins.formats.onnx.exporting.writing import tensor_type
from tapeloom_plugins.formats.onnx.training.backward import Back, Rule
from tapeloom_plugins.formats.onnx.training.values import Axes


def _as_floats(back: Back, value: str) -> str:
    return back.add("Cast", value, to=tensor_type(back.export.dtype))


def _kept(back: Back, value: str) -> str:
    """Return a reduction's output, or its gradient, so that it broadcasts against the input."""
    axes = back.input(1)
    return value if back.setting("keepdims", 1) or not axes else back.add("Unsqueeze", value, axes)


def _sum(back: Back, position: int) -> str:
    return back.add("Expand", _kept(back, back.gradient), back.shape(back.x))


def _mean(back: Back, position: int) -> str:
    add = back.add
    share = add("Div", *(_as_floats(back, add("Size", value)) for value in (back.y, back.x)))
    return add("Expand", _kept(back, add("Mul", back.gradient, share)), back.shape(back.x))


def _extreme(back: Back, position: int) -> str:
    """Ties share the gradient."""
    add, idle = back.add, back.setting("noop_with_empty_axes")
    chosen = _as_floats(back, add("Equal", back.x, _kept(back, back.y)))
    count = add("ReduceSum", chosen, back.input(1), noop_with_empty_axes=idle)
    return add("Mul", chosen, add("Div", _kept(back, back.gradient), count))


def _sum_of_squares(back: Back, position: int) -> str:
    return back.add("Mul", back.x, back.add("Mul", _kept(back, back.gradient), 2))


def _running_sum(back: Back, position: int) -> str:
    settings = {"exclusive": back.setting("exclusive"), "reverse": 1 - back.setting("reverse", 0)}
    return back.add("CumSum", back.gradient, back.input(1), **settings)


def _softmax(back: Back, position: int) -> str:
    add, axis = back.add, back.integers(back.setting("axis", -1))
    mean = add("ReduceSum", add("Mul", back.gradient, back.y), axis)
    return add("Mul", add("Sub", back.gradient, mean), back.y)


def _log_softmax(back: Back, position: int) -> str:
    add, axis = back.add, back.integers(back.setting("axis", -1))
    total = add("ReduceSum", back.gradient, axis)
    return add("Sub", back.gradient, add("Mul", add("Exp", back.y), total))


def _product(back: Back, position: int) -> str:
    """An element's slope is the product of the others, which is not y/x where x is 0."""
    add, idle = back.add, back.setting("noop_with_empty_axes")
    zeros = _as_floats(back, add("Equal", back.x, 0))
    safe = add("Add", back.x, zeros)
    product = add("ReduceProd", safe, back.input(1), noop_with_empty_axes=idle)
    count = add("ReduceSum", zeros, back.input(1), noop_with_empty_axes=idle)
    others = add("Where", add("Equal", count, zeros), add("Div", product, safe), 0)
    return add("Mul", others, _kept(back, back.gradient))


def _layer_norm(back: Back, position: int) -> str:
    add, rank, gradient = back.add, len(back.axes(back.x)), back.gradient
    axes = back.integers(*range(back.setting("axis", -1) % rank, rank))

    def mean(value: str) -> str:
        return add("ReduceMean", value, axes)

    if not back.shared:
        centred = add("Sub", back.x, mean(back.x))
        variance = add("Add", mean(add("Mul", centred, centred)), back.setting("epsilon", 1e-5))
        back.shared["deviation"] = add("Sqrt", variance)
        back.shared["normal"] = add("Div", centred, back.shared["deviation"])
    normal = back.shared["normal"]
    if position:
        return back.narrowed(add("Mul", gradient, normal) if position == 1 else gradient, position)
    scaled = add("Mul", gradient, back.input(1))
    explained = add("Add", mean(scaled), add("Mul", normal, mean(add("Mul", scaled, normal))))
    return add("Div", add("Sub", scaled, explained), back.shared["deviation"])


def _gemm(back: Back, position: int) -> str:
    """For y = alpha·a·b + beta·c, where a and b may be stored transposed."""
    if position == 2:
        scaled, c = back.add("Mul", back.gradient, back.setting("beta", 1.0)), back.input(2)
        return back.sum_to(scaled, back.values.shape(back.y), c, back.values.shape(c))
    turned = back.setting("transA", 0), back.setting("transB", 0)
    factors = [(back.gradient, 0), (back.input(1 - position), 1 - turned[1 - position])]
    factors = factors[::-1] if position else factors
    if turned[position]:  # (p·q)ᵀ = qᵀ·pᵀ.
        factors = [(name, 1 - is_turned) for name, is_turned in factors[::-1]]
    (left, first), (right, second) = factors
    return back.add("Gemm", left, right, transA=first, transB=second, alpha=back.setting("alpha"))


def _matmul(back: Back, position: int) -> str:
    add, integers, gradient = back.add, back.integers, back.gradient
    operands = list(back.operation.inputs)
    shapes = [back.axes(name) for name in operands]
    for at, axis in ((1, -1), (0, -2)):  # A vector counts as a matrix of one column or row.
        if len(shapes[at]) == 1:
            operands[at], gradient = (
                add("Unsqueeze", value, integers(axis)) for value in (operands[at], gradient)
            )
            shapes[at] = (*shapes[at], 1) if at else (1, *shapes[at])
    own, other = shapes[position], shapes[1 - position]
    if position and len(own) == 2:  # One long product, not a stack of them to add up.
        rows = (add("Flatten", value, axis=-1) for value in (operands[0], gradient))
        product = add("Gemm", *rows, transA=1)
    else:
        order = [*range(len(other) - 2), len(other) - 1, len(other) - 2]
        turned = add("Transpose", operands[1 - position], perm=order)
        product = add("MatMul", *((turned, gradient) if position else (gradient, turned)))
        if len(other) > 2:
            stack = _stack(own[:-2], other[:-2])
            product = back.sum_to(product, (*stack, 2, 2), operands[position], (*own[:-2], 2, 2))
    is_vector = operands[position] != back.input(position)
    return back.reshape(product, -1) if is_vector else product


def _stack(own: Axes, other: Axes) -> Axes:
    """Return the axes that two stacks broadcast to, with None where that is not known."""
    rank = max(len(own), len(other))
    pairs = zip(*((1,) * (rank - len(shape)) + shape for shape in (own, other)), strict=True)
    return tuple(a if b in (1, a) else b if a == 1 else None for a, b in pairs)


RULES: dict[str, Rule] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "GlobalAveragePool": _mean,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceProd": _product,
    "CumSum": _running_sum,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "LayerNormalization": _layer_norm,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
