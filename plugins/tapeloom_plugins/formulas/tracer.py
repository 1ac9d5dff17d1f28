"""Tracers: objects that behave like NumPy arrays, but only record what is done to them.

Code may change an array in place, or through a view. A tracer therefore holds no expression of
its own when it is a view, but reads and writes that of its parent.
"""

import contextvars
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

import tapeloom as tl
from tapeloom.extend import Symbolic, conditions, sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import (
    BOOL,
    FLOAT,
    CustomSlope,
    DType,
    Expression,
    constant,
    held_as,
    in_order,
    traced_as,
)
from tapeloom_plugins.formulas.indexing import Index
from tapeloom_plugins.formulas.operations import unbroadcast
from tapeloom_plugins.formulas.pairs import Complex, is_complex

Value: TypeAlias = "Tracer | Expression | sizes.Size | ArrayLike | Sequence[Value]"
"""Whatever a function of the library takes for an array."""
_Function = TypeVar("_Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What each NumPy function does to tracers, by its name. `library` fills it in."""
ON_COMPLEX: dict[str, Callable[..., Any]] = {}
"""The same, for calls in which an argument is complex."""


def implements(*names: str) -> Callable[[_Function], _Function]:
    """Register a function of the library under NumPy's names for it."""

    def register(function: _Function) -> _Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


class UntraceableError(TypeError):
    """Code did something with a tracer that cannot be recorded."""


@attrs.define
class Session:
    """One run of an author's code on tracers.

    Attributes:
        precision: The dtype of the model's floats.
        failure: The first thing that could not be recorded, even if the code caught the error.
        decide: Answers an `if` on a single value, for code that is run once for each answer.
        activations: Those with a slope of their own that the code has called, in order.
        earlier: The same from its run before, since it may make them anew each time.
    """

    precision: DType = np.dtype(np.float64)  # noqa: RUF009
    failure: UntraceableError | None = None
    decide: Callable[[Expression], bool] | None = None
    activations: list[tl.Activation] = attrs.Factory(list)
    earlier: Iterator[tl.Activation] = attrs.Factory(lambda: iter(()))

    def repeating(self) -> None:
        """Note that the code is about to run again."""
        self.earlier, self.activations = iter(self.activations), []


session: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)


has_exporter = contextvars.ContextVar[Callable[[tl.Activation], bool]](
    "has_exporter", default=lambda _: False
)
"""While a model is exported, tells the activations that need not be traced."""


@implements("activate")
def _activate(x: Value, activation: tl.Activation, owner: type[tl.Activation]) -> Expression:
    current = session.get() or Session()
    earlier = next(current.earlier, activation)
    if type(earlier) is type(activation) and repr(earlier) == repr(activation):
        activation = earlier
    current.activations.append(activation)
    return operations.elementwise(
        "activate", expression_of(x), setting=CustomSlope(activation, owner)
    )


def refuse(message: str) -> NoReturn:
    """Raise the error for code that cannot be traced. `message` says what to write instead."""
    error, current = UntraceableError(message), session.get()
    if current is not None and current.failure is None:
        current.failure = error
    raise error


def precision() -> DType:
    """Return the dtype of the model's floats."""
    return (session.get() or Session()).precision


def as_dtype(dtype: DTypeLike | None) -> DType:
    """Return the dtype that code asks for. Python's `float`, like None, is the model's."""
    return FLOAT if dtype is None or dtype is float else traced_as(dtype, precision())


def call(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Apply a function of the library, and put its result in `out` if that is given."""
    if name not in FUNCTIONS:
        refuse(f"the function `{name}` cannot be traced. Write it with simpler ones")
    out = options.pop("out", None)
    table = ON_COMPLEX if is_complex([arguments, list(options.values())]) else FUNCTIONS
    if (function := table.get(name)) is None:
        refuse(f"`{name}` cannot take complex numbers. Write it with .real and .imag")
    where = options.pop("where", True) if out is not None and name in _ufuncs else True
    with conditions.comparing_formulas():
        try:
            result = function(*arguments, **options)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # Not from the call itself.
                raise
            accepted = ", ".join(inspect.signature(function).parameters)
            refuse(f"`{name}` takes only ({accepted}), but {str(error).partition(') ')[2]}")
        result = Tracer(result) if isinstance(result, Expression) else result
        if out is None:
            return result
        if isinstance(out, Complex):
            out[...] = result if where is True else call("where", where, result, out)
            return out
        if not isinstance(out, Tracer):
            refuse("it puts a traced result in a plain array. Make that array with xp.zeros")
        out.assign(result, where)
        return out


_ufuncs = {name for name, function in vars(np).items() if isinstance(function, np.ufunc)}


@attrs.frozen
class _Link:
    """How a view follows from its parent, and how a change to it is put back."""

    parent: "Tracer"
    down: Callable[[Expression], Expression]
    up: Callable[[Expression, Expression], Expression]


class Tracer(Symbolic["Tracer"], NDArrayOperatorsMixin):
    """An array whose contents are an expression.

    Args:
        contents: Its first contents.
        read_only: If given, the name by which an attempt to change it is refused.
        like: If given, a view whose layout in memory it has.
    """

    shape: tl.Shape = ()

    def __init__(
        self, contents: Expression, *, read_only: str = "", like: "Tracer | None" = None
    ) -> None:
        self._contents, self._link = contents, None  # type: Expression, _Link | None
        self.shape, self._read_only = contents.shape, read_only
        # In elements, unless it is contiguous.
        self._strides: tuple[int, ...] | None = None if like is None else like._strides

    @property
    def base(self) -> "Tracer":
        """The tracer that it is a view of, or else itself."""
        return self if self._link is None else self._link.parent.base

    def seen_through(self, function: Callable[[Expression], Expression]) -> "Tracer":
        """Return a view that follows every change to this array, and cannot make one."""
        view = self._view(_Link(self, function, lambda x, new: x), None)
        view._read_only = "a diagonal, a broadcast or a sliding window"
        return view

    def _current(self) -> Expression:
        link = self._link
        return self._contents if link is None else link.down(link.parent._current())

    def _replace(self, contents: Expression) -> None:
        if self._read_only:
            refuse(f"it changes {self._read_only}, which is read-only. Work on a copy")
        if self._link is None:
            self._contents = contents
        else:
            self._link.parent._replace(self._link.up(self._link.parent._current(), contents))

    @property
    def expression(self) -> Expression:
        """The contents as they are now."""
        if self._link is None:
            return self._contents
        with conditions.comparing_formulas():
            return self._current()

    @property
    def strides(self) -> tuple[int, ...]:
        """How many elements apart NumPy would keep the neighbours along each axis."""
        return self._strides or _contiguous(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether NumPy would keep it in one piece, in C order."""
        return self._strides is None or _reshaped(self, (self.size,)) == (1,)

    def _view(self, link: _Link, strides: tuple[int, ...] | None) -> "Tracer":
        view = Tracer(link.down(self._current()), read_only=self._read_only)
        view._link, view._strides = link, strides
        return view

    def assign(self, value: Value, where: Value = True) -> None:
        """Do `self[...] = value`, or change only the elements `where` a condition holds."""
        with conditions.comparing_formulas():
            new = self._fitted(value, self.shape)
            if where is not True:
                new = operations.elementwise("where", expression_of(where), new, self._current())
            self._replace(operations.broadcast(new, self.shape))

    def _fitted(self, value: Value, shape: tl.Shape) -> Expression:
        new = operations.cast(expression_of(value), self._contents.dtype)
        if new.ndim > len(shape):  # Its further axes must have size 1.
            new = operations.reshape(new, new.shape[new.ndim - len(shape) :])
        return operations.broadcast(new, shape)

    def _index(self, key: object) -> Index:
        def plain(part: object) -> object:
            if isinstance(part, slice):
                return slice(
                    *(None if n is None else size_of(n) for n in (part.start, part.stop, part.step))
                )
            if isinstance(part, sizes.Size) or not is_traced(part):
                return part
            return expression_of(part)  # type: ignore[arg-type]

        try:
            return Index.parse(
                list(map(plain, key if isinstance(key, tuple) else (key,))), self.shape
            )
        except IndexError as error:
            if "xp.where" in str(error):
                refuse(str(error))
            raise

    def __getitem__(self, key: object) -> "Tracer":
        with conditions.comparing_formulas():
            index = self._index(key)
            # One whole number for each axis gives a number, which is no view.
            is_number = key is not ... and not any(
                p is None or isinstance(p, slice) for p in index.parts
            )
            if is_number or not index.is_basic:
                return Tracer(index.read(self._current()))
            return self._view(_Link(self, index.read, index.write), index.strides(self.strides))

    def __setitem__(self, key: object, value: Value) -> None:
        with conditions.comparing_formulas():
            parts = key if isinstance(key, tuple) else (key,)
            if masks := [at for at, part in enumerate(parts) if _is_mask_of_values(part)]:
                self._assign_by_mask(parts[: masks[0]], *parts[masks[0] :], value=value)
            else:
                index, current = self._index(key), self._current()
                new = self._fitted(value, (old := index.read(current)).shape)
                # `x[i] += y` has changed the view already, and then assigns it to itself.
                self._replace(current if new is old else index.write(current, new))

    def _assign_by_mask(
        self, before: tuple[object, ...], mask: "Tracer", *after: object, value: Value
    ) -> None:
        """Do `self[*before, mask, *after] = value`, on the view that keeps the mask's axes."""
        key = (*before, *([slice(None)] * mask.ndim if mask.ndim else (None,)), *after)
        if sizes.differ([expression_of(value).size], [1]) or not self._index(key).is_basic:
            refuse("a mask of values picks a number of elements that varies. Use xp.where")
        view, is_last = self[key], any(part is ... for part in before)
        kept = sum(p is None or isinstance(p, slice) for p in (after if is_last else before))
        later = kept if is_last else view.ndim - kept - max(mask.ndim, 1)
        view.assign(value, mask.reshape(mask.shape + (1,) * later))

    @property
    def dtype(self) -> DType:
        """The dtype that the array will have."""
        return held_as(self._contents.dtype, precision())

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._contents.size

    def reshaped(self, shape: tl.Shape) -> "Tracer":
        """Return the same elements in another shape: a view, if NumPy would give one."""
        link = _Link(
            self,
            lambda x: operations.reshape(x, shape),
            lambda x, new: operations.reshape(new, x.shape),
        )
        if self._strides is None:
            return self._view(link, None)
        if (strides := _reshaped(self, shape)) is not None:
            return self._view(link, strides)
        source, free = self._current(), sizes.free_axes([*self.shape, *self._strides])
        if not free:
            return Tracer(link.down(source))

        def unchanged(x: Expression, *new: Expression) -> Expression:
            """Whether it is a view depends on the sizes, which matters once either is changed."""
            if new or x is not source:
                question = "whether reshaping gives a view depends on a free axis. Add .copy()"
                conditions.refuse(question, map(repr, free))
            return link.down(x)

        return self._view(_Link(self, unchanged, unchanged), None)

    def transposed(self, order: Sequence[int]) -> "Tracer":
        """Return a view with the axes in another order."""
        link = _Link(
            self,
            lambda x: operations.transpose(x, order),
            lambda x, new: operations.transpose(new, np.argsort(order).tolist()),
        )
        return self._view(link, tuple(self.strides[axis] for axis in order))

    def __getattr__(self, name: str) -> Any:
        if name in ("item", "tolist", "get"):
            return self._as_python
        raise AttributeError(f"an array's `{name}` cannot be traced. Use xp's functions")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator["Tracer"]:
        return (self[position] for position in range(len(self)))

    def _apply(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        return call(name, *arguments, **options)

    def _activated(self, activation: tl.Activation, owner: type[tl.Activation], xp: object) -> Any:
        """Record an activation as one operation, unless its code can simply be traced."""
        if owner.slope is tl.Activation.slope and not has_exporter.get()(activation):
            return inspect.unwrap(owner.forward)(activation, xp, self)
        return call("activate", self, activation, owner)

    def _as_python(self) -> Any:
        contents = self.expression
        if contents.number is not None and self.ndim == self.shape.count(1):
            return contents.number
        sources = [node for node in in_order([contents]) if not node.operands]
        if all(node.operation in ("size", "constant") for node in sources):
            for node in sources:  # Code that needs a number from free sizes is run at each.
                int(node.setting if node.operation == "size" else 0)
        return refuse(
            "it turns an array into a Python number, which has no gradient. Keep it an array, "
            "and use xp's functions in place of math's"
        )

    def __bool__(self) -> bool:
        if any(node.operation in ("leaf", "random") for node in in_order([self.expression])):
            if (current := session.get()) and current.decide and self.size == 1:
                return current.decide(self.expression)
            refuse(
                "a Python `if`, `and`, `or`, `min` or `max` depends on an array's values. "
                "Use xp.where(condition, a, b), & and |, or xp.minimum and xp.maximum"
            )
        return bool(self._as_python())

    def __float__(self) -> float:
        return float(self._as_python())

    def __int__(self) -> int:
        return int(self._as_python())

    def __array__(self, *_: object, **__: object) -> NoReturn:
        refuse(
            "it turns a traced array into a plain one, which has no gradient. Use xp.stack to "
            "join arrays, xp.zeros to make one to assign to, and xp's functions on it. For SciPy's "
            "logsumexp, call xp.logaddexp.reduce"
        )

    def __repr__(self) -> str:
        return f"Tracer({self.shape}, {self.dtype})"


def _is_mask_of_values(part: object) -> bool:
    is_mask = isinstance(part, Tracer) and part.dtype == BOOL
    return is_mask and unbroadcast(expression_of(part)).operation != "constant"  # type: ignore[arg-type]


def _contiguous(shape: tl.Shape) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1][: len(shape)]


def _reshaped(x: Tracer, shape: tl.Shape) -> tuple[int, ...] | None:
    """Return the strides of a view of `x` in another shape, or None if that takes a copy."""
    runs: list[tuple[int, int]] = []  # The size and stride of each evenly spaced run, last first.
    for size, stride in zip(x.shape[::-1], x.strides[::-1], strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    strides, reached = [], 1
    for size in shape[::-1]:
        strides.append(runs[0][1] * reached if runs else 1)
        reached *= size
        if len(runs) > 1 and reached == runs[0][0]:
            runs, reached = runs[1:], 1
    return None if len(runs) > 1 else tuple(strides[::-1])


def is_traced(value: object) -> bool:
    """Whether a value is, or holds, a tracer or a size that follows a free axis."""
    nested = isinstance(value, list | tuple) and any(map(is_traced, value))
    return nested or isinstance(value, Tracer | Complex | sizes.Size)


def expression_of(value: Value) -> Expression:
    """Return the expression for a tracer, a size, a number, an array, or a sequence of those."""
    if isinstance(value, Tracer):
        if unbroadcast(contents := value.expression).operation == "unset" and value.size:
            refuse("it reads a buffer before it has filled it. Assign with `buffer[...] = value`")
        return contents
    if isinstance(value, Expression | sizes.Size):
        return value if isinstance(value, Expression) else operations.of_size(value)
    if isinstance(value, Complex):
        refuse("it has complex numbers where real ones are needed. Take .real, .imag or abs()")
    if is_traced(value):
        return expression_of(call("stack", value))
    if (array := np.asarray(value)).dtype == object and any(map(is_traced, array.flat)):
        return expression_of(array.tolist())
    return constant(array)


def tracer(value: Value) -> Tracer:
    """Return `value` itself if it is a tracer, and otherwise a new one."""
    return value if isinstance(value, Tracer) else Tracer(expression_of(value))


def read_only_view(function: Callable[..., Value]) -> Callable[..., Tracer]:
    """Return a function of the library whose result, as NumPy's, follows its first argument."""

    @functools.wraps(function)
    def view(x: Value, *rest: object, **options: object) -> Tracer:
        return tracer(x).seen_through(
            lambda x: expression_of(function(Tracer(x), *rest, **options))
        )

    return view


def size_of(value: object) -> int:
    """Return a size, a count or a bound: a whole number, or a `Size` that follows a free axis."""
    if isinstance(value, Tracer) and not value.ndim and value.expression.kind == "i":
        value = value.expression.setting if value.expression.operation == "size" else int(value)
    return value if isinstance(value, sizes.Size) else operator.index(value)  # type: ignore[arg-type, return-value]


def shape_of(value: object) -> tl.Shape:
    """Return a shape that is given as one size or as several."""
    is_many = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim)
    return tuple(map(size_of, value if is_many else [value]))  # type: ignore[call-overload]
