"""NumPy's functions on tensors: the library gives an expression, and that becomes nodes."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom.extend import conditions, sizes, spec_of, suggest
from tapeloom_plugins.formulas import library, operations, stable  # noqa: F401
from tapeloom_plugins.formulas.pairs import Complex
from tapeloom_plugins.formulas.tracer import FUNCTIONS, Session, Tracer, call, session
from tapeloom_plugins.layers.tensor_maths.nodes import Wired, Wiring, ancestors
from tapeloom_plugins.layers.tensor_maths.writing import Operands, augmented

# Results that `if` would be asked about for their value. Of any other tensor, `if` asks whether
# it was given, as in `if lengths:`.
_conditions: weakref.WeakSet[tl.Tensor] = weakref.WeakSet()
_REWRITTEN = {*stable.REWRITES, "log2", "log10", "reciprocal", "float_power"}
_TAKING_FLAGS = {"equal", "not_equal", "full_like", "nan_to_num", "linalg.norm", "astype", "pad"}
_TAKING_SHAPES = {"reshape", "broadcast_to", "tile", "repeat"}
_TAKING_TEXT = {
    "flatten": 1,
    "einsum": 0,
    "astype": 1,
    "pad": 2,
    "linalg.norm": 1,
    "ravel": 1,
    "reshape": 2,
}


class NoValuesError(tl.UsageError, TypeError):
    """A tensor was taken for an array. Code that probes for arrays expects a TypeError."""


def wire(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Add the nodes that compute NumPy's function `name`, and return its result."""
    if name in _ON_TENSORS:
        return _ON_TENSORS[name](*arguments, **options)
    if name not in FUNCTIONS:
        raise NoValuesError(
            f"NumPy's {name} does not work on tensors. {suggest(name, FUNCTIONS)} "
            "Write it with functions that do, or as a layer of your own."
        )
    if not isinstance(options.get("out"), Wired | None):
        raise tl.UsageError(
            f"{name} cannot write a tensor into an array. Write `a = a + x`, not `a += x` or out=."
        )
    if name not in _TAKING_FLAGS:
        _refuse_identity_test(*arguments[: 1 if name == "where" else None])
    if isinstance(getattr(np, name, None), np.ufunc) and any(x is None for x in arguments):
        raise tl.UsageError(
            f"{name} got None, which `shape` shows for a size that follows from free axes. "
            "np.size(x, axis) gives that size."
        )
    tensors = list(_tensors_in([arguments, list(options.values())]))
    depth = stable.DEPTH if name in _REWRITTEN else int(name == "setitem")
    operands = Operands(Wiring(tensors, depth), arguments[0] if name == "setitem" else None)

    def traced(value: object, *, is_shape: bool = name in _TAKING_SHAPES) -> object:
        if isinstance(value, tuple | list):
            sized = (_size_named(None, tensors) if is_shape and x is None else x for x in value)
            return (list if isinstance(value, list) else tuple)(map(traced, sized))
        if isinstance(value, slice):
            return slice(traced(value.start), traced(value.stop), traced(value.step))
        if isinstance(value, str) and (name in _TAKING_SHAPES or _is_axis(value, tensors)):
            return _size_named(value, tensors)
        if isinstance(value, Complex):
            imag = operands.tracer(value.imag)
            return Complex(
                call("zeros_like", imag) if value.is_imaginary else traced(value.real), imag
            )
        return operands.tracer(value) if isinstance(value, Wired) else value

    with _wiring(name, tensors):
        given = [x if at == _TAKING_TEXT.get(name) else traced(x) for at, x in enumerate(arguments)]
        named = {
            k: x if k in ("mode", "order", "ord", "dtype") else traced(x)
            for k, x in options.items()
        }
        result = call(name, *given, **named)
        operands.write_back()
        return options.get("out") or _wired(name, result, operands, tensors)


@contextlib.contextmanager
def _wiring(name: str, tensors: list[Wired]) -> Iterator[None]:
    """Keep operations as they are written, and word the library's errors for tensors."""
    kept, traced = operations.verbatim.set(True), session.set(Session(np.dtype(np.float32)))
    try:
        with conditions.comparing_formulas(), np.errstate(all="ignore"):
            yield
    except conditions.FreeSizeError as error:
        raise NoValuesError(
            f"Cannot apply {name} to {tensors[0]!r} along an axis whose size is free. Index it, as "
            "in x[:, 0]. Only a layer with several outputs gives a tuple to unpack."
        ) from error
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        if isinstance(error, tl.UsageError):
            raise
        reason, shapes = re.sub(r"\bxp\b", "np", str(error)).rstrip("."), [x.shape for x in tensors]
        raise NoValuesError(f"{name} cannot take inputs of shapes {shapes}: {reason}.") from None
    finally:
        session.reset(traced)
        operations.verbatim.reset(kept)


def _wired(name: str, result: object, operands: Operands, given: list[Wired]) -> object:
    if isinstance(result, tuple | list):
        named = getattr(result, "_make", type(result))
        return named(_wired(name, part, operands, given) for part in result)
    if isinstance(result, Complex):
        real, imag = (operands.tensor(part, name) for part in (result.real, result.imag))
        return Complex(real, imag, is_imaginary=result.real.expression.number == 0)
    if isinstance(result, sizes.Size):
        result = Tracer(operations.of_size(result))
    if not isinstance(result, Tracer):
        return result
    tensor = operands.tensor(result, name)
    is_new = isinstance(tensor, tl.Tensor) and all(tensor is not x for x in given)
    if is_new and (tensor.dtype == "bool" or not tensor.ndim):
        _conditions.add(tensor)  # type: ignore[arg-type]
    return tensor


def _tensors_in(value: object) -> Iterator[Wired]:
    if isinstance(value, Wired):
        yield value
    elif isinstance(value, Complex):
        yield from (value.real, value.imag)
    elif isinstance(value, slice):
        yield from _tensors_in([value.start, value.stop, value.step])
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors_in(part)


def _refuse_identity_test(*values: object) -> None:
    """Refuse Python's True and False, which is all that `x == 0` gives for a tensor."""
    if any(
        isinstance(x, bool)
        for value in values
        for x in (value if type(value) is tuple else [value])
    ):
        raise tl.UsageError(
            "Maths on tensors got a plain True or False. On tensors, == and != tell whether two "
            "are the same object: to compare values, use np.equal and np.not_equal. "
            "If you mean a constant, write np.bool_(flag)."
        )


def _is_axis(name: str, tensors: list[Wired]) -> bool:
    return any(name in x.shape for x in ancestors(tensors) if isinstance(x, tl.Input))


def _size_named(name: str | None, tensors: list[Wired]) -> sizes.Size:
    """Return the free axis of this name, or for None the only size that shows as None."""
    inputs = [x for x in ancestors(tensors) if isinstance(x, tl.Input)]
    shown = [
        pair for x in (*inputs, tensors[0]) for pair in zip(x.shape, spec_of(x).shape, strict=True)
    ]
    if len(found := {size for label, size in shown if label == name}) != 1:
        raise tl.UsageError(
            f"Cannot tell which size {name!r} stands for beside shape {tensors[0].shape}. "
            "Name the axis in its Input, or write -1 or np.size(x, axis)."
        )
    return found.pop()  # type: ignore[return-value]


def _truth(x: Wired) -> bool:
    if x in _conditions:
        raise NoValuesError(
            "A tensor has no value while a model is wired, so `if`, `and`, `or`, `not`, max() and "
            "min() cannot ask about it. Use np.where(condition, a, b), the operators &, | and ~, "
            "or np.maximum and np.minimum. To ask whether it was given, write `is not None`."
        )
    return True


def _refuse_conversion(x: Wired, dtype: object = None, copy: object = None) -> None:
    raise NoValuesError(
        f"{x!r} has no values while a model is wired, so it cannot become an array. Join tensors "
        "with np.stack, index an array by a tensor with tl.layers.Constant(array)()[tensor], "
        "or build a Model and call predict. To count steps, use np.arange(np.size(x, 1), like=x). "
        "For SciPy's logsumexp, call np.logaddexp.reduce."
    )


def _length(x: Wired) -> int:
    if x.shape and isinstance(x.shape[0], int):
        return x.shape[0]
    raise NoValuesError(
        f"len() needs a fixed first axis outside a scan's step, but got {x!r}. np.size(x, 0) gives "
        "a free size as a tensor, and np.arange(np.size(x, 0), like=x) numbers the rows."
    )


_ON_TENSORS: dict[str, Any] = {
    "bool": _truth,
    "asarray": _refuse_conversion,
    "len": _length,
    "augmented": augmented,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}
