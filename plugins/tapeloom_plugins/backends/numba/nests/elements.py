"""Element-wise primitives on vectors of floats, integers or truth values, of any width."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from tapeloom_plugins.backends.numba.blocks.approximations import ONE_BY_ONE
from tapeloom_plugins.backends.numba.blocks.emitting import DOUBLE, FLOAT, WORD, Emitter, Splat
from tapeloom_plugins.backends.numba.blocks.vectors import Vector
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.formulas.array_calls import element_function
from tapeloom_plugins.formulas.expressions import DType, Expression, held_as

_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_ON_BITS = {"logical_and": "and_", "logical_or": "or_", "logical_xor": "xor", "logical_not": "not_"}
_ON_BITS |= {"add": "add", "subtract": "sub", "multiply": "mul", "negative": "neg"}


def element_type(dtype: DType) -> ir.Type:
    """Return the type of one value in a register."""
    if dtype.kind != "f":
        return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    if dtype.itemsize not in (4, 8):
        raise UncompilableError(f"{dtype} cannot be compiled")
    return FLOAT if dtype.itemsize == 4 else DOUBLE


def number(value: float, dtype: DType, lanes: int = 1) -> ir.Value:
    """Return a constant."""
    with np.errstate(over="ignore"):
        return Splat(element_type(dtype), lanes, dtype.type(value).item())


def widened(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """Repeat a value of one lane. A wider one has the right width already."""
    if value.type.count >= lanes:
        return value
    if isinstance(value, Splat):
        return Splat(value.type.element, lanes, value.number)
    return Emitter(builder).shuffle(value, value, [0] * lanes)


def apply(
    builder: ir.IRBuilder, node: Expression, values: Sequence[ir.Value], precision: DType
) -> ir.Value:
    """Return an element-wise operation's result, as wide as the widest of its operands."""
    lanes, name = max(value.type.count for value in values), node.operation
    if (
        lanes == 1
        and name not in ONE_BY_ONE
        and "i" not in (x.kind for x in (node, *node.operands))
    ):
        return _in_first_lane(builder, node, values, precision)
    values = [widened(builder, value, lanes) for value in values]
    given, wanted = (held_as(x.dtype, precision) for x in (node.operands[-1], node))
    if name == "where":
        return builder.select(*values)
    if name == "cast":
        return _cast(builder, values[0], given, wanted)
    if given.kind != "f":
        return _on_integers(builder, name, values, given)
    vectors = [Vector(Emitter(builder, lanes, element_type(given)), value) for value in values]
    try:
        result = vectors[0].like(element_function(node, np, precision)(*vectors))
    except (TypeError, AttributeError) as error:
        raise UncompilableError(f"{name} cannot be compiled: {error}") from error
    return result.truths if wanted.kind == "b" else result.floats


def _in_first_lane(
    builder: ir.IRBuilder, node: Expression, values: Sequence[ir.Value], precision: DType
) -> ir.Value:
    """Compute one number in a short vector. A scalar comparison would go by way of the flags."""
    lanes, shuffle = 16 // precision.itemsize, Emitter(builder).shuffle

    def padded(x: ir.Value) -> ir.Value:
        if isinstance(x, Splat):
            return widened(builder, x, lanes)
        return getattr(x, "padded", None) or shuffle(x, x.type(None), [0, *[1] * (lanes - 1)])

    vectors = list(map(padded, values))
    if node.operation == "chain":
        result = _product_or(builder, vectors, lambda: apply(builder, node, vectors, precision))
    else:
        result = apply(builder, node, vectors, precision)
    single = shuffle(result, result, [0])
    single.padded = result
    return single


def _product_or(
    builder: ir.IRBuilder, factors: Sequence[ir.Value], careful: Callable[[], ir.Value]
) -> ir.Value:
    """Return a plain product, or `careful()` if it is NaN. Nothing then waits for the test."""
    product, before = builder.fmul(*factors), builder.block
    first = builder.extract_element(product, WORD(0))
    with builder.if_then(builder.fcmp_unordered("uno", first, first), likely=False):
        other, inside = careful(), builder.block
    result = builder.phi(product.type)
    result.add_incoming(product, before)
    result.add_incoming(other, inside)
    return result


def _cast(builder: ir.IRBuilder, value: ir.Value, old: DType, new: DType) -> ir.Value:
    target = ir.VectorType(element_type(new), value.type.count)
    is_wider = old.kind == "b" or new.itemsize > old.itemsize
    if old.kind == "f" and new.kind == "f":
        name = "fpext" if is_wider else "fptrunc"
    elif old.kind == "f":  # The plain instruction is undefined for NaN, which padding may hold.
        source = f"v{value.type.count}f{8 * old.itemsize}"
        name = f"llvm.fptosi.sat.v{value.type.count}i{8 * new.itemsize}.{source}"
        return Emitter(builder).call(name, target, value)
    elif new.kind == "f":
        name = "sitofp" if old.kind == "i" else "uitofp"
    else:
        name = "trunc" if not is_wider else "sext" if old.kind == "i" else "zext"
    return getattr(builder, name)(value, target)


def _on_integers(
    builder: ir.IRBuilder, name: str, values: Sequence[ir.Value], dtype: DType
) -> ir.Value:
    compare = builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned
    a, b = values[0], values[-1]
    zero, one = (number(value, dtype, a.type.count) for value in (0, 1))
    match name:
        case _ if name in _ON_BITS:
            return getattr(builder, _ON_BITS[name])(*values)
        case _ if name in _COMPARISONS:
            return compare(_COMPARISONS[name], a, b)
        case "maximum" | "minimum":
            return builder.select(compare(">" if name == "maximum" else "<", a, b), a, b)
        case "clip":
            raised = _on_integers(builder, "maximum", values[:2], dtype)
            return _on_integers(builder, "minimum", [raised, b], dtype)
        case "absolute":
            return builder.select(compare("<", a, zero), builder.neg(a), a)
        case "sign" if dtype.kind == "i":
            return _on_integers(builder, "clip", [a, builder.neg(one), one], dtype)
        case "remainder" | "floor_divide" if dtype.kind == "i":
            # The instruction traps at 0, and at -1 for the lowest integer. It rounds toward zero.
            is_unsafe = builder.icmp_unsigned("<=", builder.add(b, one), one)
            quotient = builder.sdiv(a, divisor := builder.select(is_unsafe, one, b))
            rest = builder.sub(a, builder.mul(quotient, divisor))
            is_over = builder.and_(
                compare("!=", rest, zero), compare("<", builder.xor(rest, b), zero)
            )
            if name == "remainder":
                return builder.select(is_over, builder.add(rest, b), rest)
            quotient = builder.select(is_over, builder.sub(quotient, one), quotient)
            return builder.select(is_unsafe, builder.mul(a, b), quotient)
    raise UncompilableError(f"{name} of {dtype} cannot be compiled")
