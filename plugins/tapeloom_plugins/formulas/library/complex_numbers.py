"""NumPy's functions of complex numbers, from those of their real and imaginary parts."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.library.arithmetic import apply, floating, where
from tapeloom_plugins.formulas.pairs import Complex, is_complex, is_complex_dtype
from tapeloom_plugins.formulas.tracer import (
    FUNCTIONS,
    ON_COMPLEX,
    Tracer,
    call,
    is_traced,
    refuse,
    tracer,
)

_LARGEST_MULTIPLIED_POWER = 100  # As in NumPy.
_LINEAR = """
    positive copy negative getitem reshape ravel flatten squeeze expand_dims transpose
    matrix_transpose swapaxes moveaxis broadcast_to atleast_1d atleast_2d take take_along_axis
    repeat tile roll flip tril triu diag diagonal trace linalg.diagonal linalg.trace
    lib.stride_tricks.sliding_window_view sum mean cumsum stop split array_split unstack
"""
"""Functions that treat the two parts of their first argument alike, and each on its own."""


def paired(real: Any, imag: Any, *shapes: tuple[int, ...]) -> Complex:
    """Return real + i·imag, as floats of one dtype, broadcast against each other and `shapes`."""
    parts = [floating(part).expression for part in (real, imag)]
    shape = operations.broadcast_shapes(*shapes, *(part.shape for part in parts))
    dtype = operations.common_dtype(parts)
    return Complex(*(Tracer(operations.broadcast(operations.cast(x, dtype), shape)) for x in parts))


def as_complex(value: Any) -> Complex:
    """Return any operand as a pair of tracers."""
    if isinstance(value, Complex):
        return value
    if not is_complex(value):
        return paired(value, 0.0)
    if is_traced(value):
        return ON_COMPLEX["stack"](value)  # type: ignore[no-any-return]
    return paired(np.real(value), np.imag(value))


def _is(number: float, x: Tracer) -> bool:
    return x.expression.number == number


def _plus(a: Tracer, b: Tracer, sign: int = 1) -> Tracer:
    """Return a ± b. A part that is zero costs nothing, so `x + 1j * y` is just the two."""
    if _is(0, b):
        return a
    if _is(0, a):
        return b if sign > 0 else -b
    return apply("add" if sign > 0 else "subtract", a, b)


def _times(a: Tracer, b: Tracer) -> Tracer:
    for one, other in ((a, b), (b, a)):
        if _is(1, one):
            shape = operations.broadcast_shapes(a.shape, b.shape)
            return Tracer(operations.broadcast(other.expression, shape))
    return apply("multiply", a, b)


def _sum(a: Any, b: Any, sign: int) -> Complex:
    a, b = as_complex(a), as_complex(b)
    return paired(_plus(a.real, b.real, sign), _plus(a.imag, b.imag, sign), a.shape, b.shape)


def _product(function: Callable[..., Tracer], *operands: Any) -> Complex:
    """Multiply out a function that is linear in each operand, without the terms that are zero."""
    pairs = [(z.real, z.imag) for z in map(as_complex, operands)]
    totals = [tracer(0.0), tracer(0.0)]
    for chosen in itertools.product(*(_parts_of(pair) for pair in pairs)):
        term = function(*(pair[at] for pair, at in zip(pairs, chosen, strict=True)))
        turns, part = divmod(sum(chosen), 2)  # The term has the factor i ** sum(chosen).
        totals[part] = _plus(totals[part], term, (-1) ** turns)
    return paired(totals[0], totals[1], term.shape)


def _parts_of(pair: tuple[Tracer, Tracer]) -> list[int]:
    return [at for at, part in enumerate(pair) if not _is(0, part)] or [0]


def _bilinear(name: str) -> Callable[..., Complex]:
    return lambda a, b, *rest, **options: _product(
        lambda x, y: call(name, x, y, *rest, **options), a, b
    )


def _linear(name: str) -> Callable[..., Any]:
    def function(z: Any, *rest: Any, **options: Any) -> Any:
        if is_complex([*rest, *options.values()]):
            refuse(f"only the first argument of `{name}` can be complex")
        z = as_complex(z)
        real, imag = (call(name, part, *rest, **options) for part in (z.real, z.imag))
        if isinstance(real, Tracer):
            return Complex(real, imag)
        return type(real)(map(Complex, real, imag))

    return function


def _joining(name: str) -> Callable[..., Complex]:
    def function(arrays: Any, *rest: Any, **options: Any) -> Complex:
        real, imag = zip(*((z.real, z.imag) for z in map(as_complex, arrays)), strict=True)
        return Complex(*(call(name, parts, *rest, **options) for parts in (real, imag)))

    return function


def _making(name: str, *, takes_fill: bool) -> Callable[..., Complex]:
    """Return a function that makes an array. Its parts have the model's type."""

    def function(like: Any, *rest: Any, dtype: object = complex) -> Complex:
        given = [each for each in rest if not is_complex_dtype(each)]
        if not is_complex_dtype(dtype) or len(given) != takes_fill:
            refuse(f"`{name}` cannot make real numbers of complex ones. Take .real")
        shape = as_complex(like).shape if name.endswith("_like") else like
        if name.startswith("empty"):
            return Complex(call("empty", shape), call("empty", shape))
        fill = as_complex(given[0] if given else float(name.startswith("ones")))
        return Complex(call("full", shape, fill.real), call("full", shape, fill.imag))

    return function


def _converted(z: Any, dtype: object = None) -> Complex:
    if dtype is not None and not is_complex_dtype(dtype):
        refuse("converting complex numbers to real ones would drop a part. Take .real")
    return as_complex(z)


def _divide(a: Any, b: Any) -> Complex:
    """Scale the divisor first, so that its square neither overflows nor vanishes."""
    a, b = as_complex(a), as_complex(b)
    if _is(0, b.imag):
        return _product(lambda part: part / b.real, a)
    scale = apply("stop", apply("maximum", abs(b.real), abs(b.imag)))
    unit = paired(b.real / scale, -b.imag / scale)
    return _divide(a * unit, b.real * unit.real - b.imag * unit.imag)


def _polar(radius: Tracer, angle: Tracer) -> Complex:
    return paired(_times(radius, apply("cos", angle)), _times(radius, apply("sin", angle)))


def _log(z: Complex) -> Complex:
    return paired(apply("log", abs(z)), _angle(z))


def _angle(z: Any, deg: bool = False) -> Tracer:
    z = as_complex(z)
    angle = apply("arctan2", z.imag, z.real)
    return angle * (180 / math.pi) if deg else angle


def _power(base: Any, exponent: Any) -> Complex:
    z, w = as_complex(base), as_complex(exponent)
    count = w.real.expression.number if _is(0, w.imag) and not w.ndim else None
    if count is None or abs(count) > _LARGEST_MULTIPLIED_POWER or count % 1:
        return ON_COMPLEX["where"](z == 0, w == 0, call("exp", w * _log(z)))  # type: ignore[no-any-return]
    result = as_complex(call("ones_like", z.real))
    for bit in f"{abs(int(count)):b}":
        result = result * result * z if bit == "1" else result * result
    return 1 / result if count < 0 else result


def _sqrt(z: Complex) -> Complex:
    larger = apply("sqrt", (abs(z) + abs(z.real)) / 2)
    smaller = where(larger == 0, 0.0, z.imag / (2 * larger))
    sign = where(call("signbit", z.imag), -1.0, 1.0)
    is_right = z.real >= 0
    return paired(where(is_right, larger, sign * smaller), where(is_right, smaller, sign * larger))


def _where(condition: Any, a: Any, b: Any) -> Complex:
    a, b = as_complex(a), as_complex(b)
    return paired(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def _equal(a: Any, b: Any) -> Tracer:
    a, b = as_complex(a), as_complex(b)
    return (a.real == b.real) & (a.imag == b.imag)  # type: ignore[no-any-return]


def _pad(z: Any, *rest: Any, constant_values: Any = 0, **options: Any) -> Complex:
    z, fill = as_complex(z), as_complex(constant_values)
    pairs = ((z.real, fill.real), (z.imag, fill.imag))
    return Complex(*(call("pad", x, *rest, constant_values=v, **options) for x, v in pairs))


def _prod(z: Complex, axis: int, *, keepdims: bool = False) -> Complex:
    product = functools.reduce(np.multiply, call("unstack", z, axis=axis))
    return call("expand_dims", product, axis) if keepdims else product  # type: ignore[no-any-return]


def _cumprod(z: Complex, axis: int) -> Complex:
    products = itertools.accumulate(call("unstack", z, axis=axis), np.multiply)
    return call("stack", list(products), axis)  # type: ignore[no-any-return]


def _solve(a: Any, b: Any) -> Complex:
    """Solve the real system [[Re a, -Im a], [Im a, Re a]]·x = [Re b, Im b]."""
    a, b = as_complex(a), as_complex(b)
    join = functools.partial(call, "concatenate")
    matrix = join([join([a.real, -a.imag], -1), join([a.imag, a.real], -1)], -2)
    axis = -min(b.ndim, 2)
    return Complex(
        *call("split", call("linalg.solve", matrix, join([b.real, b.imag], axis)), 2, axis)
    )


def _of_parts(name: str, combine: str) -> Callable[..., Tracer]:
    return lambda z, *rest, **options: call(
        combine, *(call(name, part, *rest, **options) for part in (z.real, z.imag))
    )


ON_COMPLEX.update({name: _linear(name) for name in _LINEAR.split()})
ON_COMPLEX.update({name: _joining(name) for name in ("concatenate", "stack", "hstack", "vstack")})
ON_COMPLEX.update({n: _bilinear(n) for n in ("matmul", "dot", "inner", "outer", "tensordot")})
ON_COMPLEX.update(
    {
        name + like: _making(name + like, takes_fill=name == "full")
        for name in ("empty", "zeros", "ones", "full")
        for like in ("", "_like")
    }
)
ON_COMPLEX.update(
    {
        "add": lambda a, b: _sum(a, b, 1),
        "subtract": lambda a, b: _sum(a, b, -1),
        "multiply": lambda a, b: _product(_times, a, b),
        "divide": _divide,
        "power": _power,
        "square": lambda z: z * z,
        "reciprocal": lambda z: 1 / z,
        "sqrt": _sqrt,
        "exp": lambda z: _polar(apply("exp", z.real), z.imag),
        "log": _log,
        "absolute": lambda z: call("hypot", z.real, z.imag),
        "angle": _angle,
        "conjugate": lambda z: Complex(z.real.copy(), -z.imag),
        "real": lambda z: z.real,
        "imag": lambda z: z.imag,
        "where": _where,
        "equal": _equal,
        "not_equal": lambda a, b: ~_equal(a, b),
        "isnan": _of_parts("isnan", "logical_or"),
        "isfinite": _of_parts("isfinite", "logical_and"),
        "var": _of_parts("var", "add"),
        "std": _of_parts("std", "hypot"),
        "prod": _prod,
        "cumprod": _cumprod,
        "diff": lambda z, n=1, axis=-1: _linear("diff")(z, n, axis),
        "pad": _pad,
        "einsum": lambda subscripts, *operands, optimize=False: _product(
            functools.partial(call, "einsum", subscripts), *operands
        ),
        "vecdot": lambda a, b, *, axis=-1: _bilinear("vecdot")(as_complex(a).conj(), b, axis=axis),
        "linalg.norm": lambda z, *rest, **options: call("linalg.norm", abs(z), *rest, **options),
        "linalg.solve": _solve,
        "linalg.inv": lambda z: _solve(z, call("eye", z.shape[-1])),
        "asarray": _converted,
        "array": lambda z, dtype=None: _converted(z, dtype).copy(),
        "astype": lambda z, dtype: _converted(z, dtype).copy(),
        "shape": lambda z: z.shape,
        "ndim": lambda z: z.ndim,
        "size": lambda z, axis=None: call("size", z.real, axis),
    }
)
FUNCTIONS.update(
    real=tracer,
    imag=lambda x: call("zeros_like", x),
    conjugate=FUNCTIONS["copy"],
    angle=_angle,
)
