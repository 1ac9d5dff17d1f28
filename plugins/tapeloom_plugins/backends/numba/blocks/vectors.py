"""Values that look like NumPy arrays, and turn what is done to them into vector instructions.

This is how a plain element-wise function, ours or a third party's, gets compiled. Whatever has
no instruction here raises `TypeError`, and the caller falls back to NumPy.
"""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from tapeloom_plugins.backends.numba.blocks.emitting import FLOAT, Emitter

OPERATIONS: dict[Any, Callable[..., Any]] = {}
"""What each NumPy function does to vectors."""


class Vector(NDArrayOperatorsMixin):
    """A register of floats or of truth values."""

    def __init__(self, emitter: Emitter, value: ir.Value) -> None:
        self.emitter, self.value = emitter, value
        self.dtype = np.dtype(np.float32 if emitter.element == FLOAT else np.float64)

    def like(self, value: object) -> "Vector":
        """Return a number, an instruction or a vector as a vector."""
        if isinstance(value, numbers.Real | np.bool_):
            value = self.emitter.constant(float(self.dtype.type(value)))
        if not isinstance(value, Vector | ir.Value):
            raise TypeError(f"a {type(value).__name__} cannot be compiled")
        return value if isinstance(value, Vector) else Vector(self.emitter, value)

    @property
    def _has_floats(self) -> bool:
        return bool(self.value.type.element == self.emitter.element)

    @property
    def floats(self) -> ir.Value:
        """The instruction, with truth values as 1 and 0."""
        if self._has_floats:
            return self.value
        return self.emitter.builder.select(
            self.value, self.emitter.constant(1), self.emitter.constant(0)
        )

    @property
    def truths(self) -> ir.Value:
        """The instruction, with floats as whether they are non-zero."""
        return (self != 0).value if self._has_floats else self.value

    def with_bits(self, operation: str, operand: int) -> "Vector":
        """Apply an integer instruction, such as `shl`, to the floats' bits."""
        emitter, word = (
            self.emitter,
            self.emitter.constant(operand, ir.IntType(8 * self.dtype.itemsize)),
        )
        bits = getattr(emitter.builder, operation)(
            emitter.builder.bitcast(self.floats, word.type), word
        )
        return self.like(emitter.builder.bitcast(bits, emitter.vector))

    def astype(self, dtype: DTypeLike) -> "Vector":
        """Allow the usual way of turning truth values into floats."""
        if np.dtype(dtype) not in (np.float32, np.float64) and self._has_floats:
            raise TypeError(f"a conversion to {dtype} cannot be compiled")
        return self.like(self.floats)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        (target,) = options.pop("out", (None,))
        result = self.__array_function__(ufunc, (), inputs, options)
        if isinstance(target, Vector):
            target.value = result.value
            return target
        return result

    def __array_function__(
        self, function: Callable[..., object], types: object, inputs: Any, options: Any
    ) -> Any:
        if function not in OPERATIONS or options:
            raise TypeError(f"numpy.{function.__name__} cannot be compiled")
        return OPERATIONS[function](*map(self.like, inputs))

    def __bool__(self) -> bool:
        raise TypeError("a branch on a value cannot be compiled: use xp.where")

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("a conversion to an array cannot be compiled")


def _arithmetic(name: str) -> Callable[..., Vector]:
    # "contract" allows fused multiply-adds. Other fast-math flags would lose NaNs.
    return lambda a, b: a.like(
        getattr(a.emitter.builder, name)(a.floats, b.floats, flags=["contract"])
    )


def _comparison(symbol: str) -> Callable[..., Vector]:
    name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda a, b: a.like(getattr(a.emitter.builder, name)(symbol, a.floats, b.floats))


def _logic(name: str) -> Callable[..., Vector]:
    return lambda a, *others: a.like(
        getattr(a.emitter.builder, name)(*(v.truths for v in (a, *others)))
    )


def _instruction(name: str) -> Callable[..., Vector]:
    return lambda a, *others: a.like(a.emitter.math(name, *(v.floats for v in (a, *others))))


def _where(condition: Vector, a: Vector, b: Vector) -> Vector:
    return a.like(a.emitter.builder.select(condition.truths, a.floats, b.floats))


def _extreme(beats: Any) -> Callable[..., Vector]:
    """Return a maximum or minimum that, like NumPy's, passes on a NaN from either side."""

    def choose(a: Vector, b: Vector) -> Vector:
        if isinstance(a.value, ir.Constant):
            a, b = b, a
        plain = _where(beats(b, a), b, a)  # One instruction, which passes on a NaN from `a`.
        return plain if isinstance(b.value, ir.Constant) else _where(b != b, b, plain)

    return choose


OPERATIONS.update(
    {
        np.add: _arithmetic("fadd"),
        np.subtract: _arithmetic("fsub"),
        np.multiply: _arithmetic("fmul"),
        np.divide: _arithmetic("fdiv"),
        np.negative: lambda a: a.like(a.emitter.builder.fneg(a.floats)),
        np.positive: lambda a: a.like(a.floats),
        np.square: lambda a: a * a,
        np.reciprocal: lambda a: 1 / a,
        np.less: _comparison("<"),
        np.less_equal: _comparison("<="),
        np.greater: _comparison(">"),
        np.greater_equal: _comparison(">="),
        np.equal: _comparison("=="),
        np.not_equal: _comparison("!="),
        np.isnan: lambda a: a != a,
        **dict.fromkeys((np.bitwise_and, np.logical_and), _logic("and_")),
        **dict.fromkeys((np.bitwise_or, np.logical_or), _logic("or_")),
        **dict.fromkeys((np.invert, np.logical_not), _logic("not_")),
        **dict.fromkeys((np.absolute, np.fabs), _instruction("fabs")),
        **{
            getattr(np, name): _instruction(name)
            for name in ("sqrt", "floor", "ceil", "rint", "copysign")
        },
        np.logical_xor: _logic("xor"),
        np.tan: lambda a: np.sin(a) / np.cos(a),
        np.where: _where,
        np.maximum: _extreme(np.greater),
        np.minimum: _extreme(np.less),
        np.clip: lambda a, low, high: np.minimum(np.maximum(a, low), high),
        np.sign: lambda a: np.where(a > 0, 1.0, np.where(a < 0, -1.0, a)),
        np.zeros_like: lambda a: a.like(0),
        np.ones_like: lambda a: a.like(1),
    }
)
