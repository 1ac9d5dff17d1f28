"""Stand-ins: objects that behave like NumPy arrays, but only record what is done to them.

Code may change an array in place, or through a view. A stand-in therefore holds no expression of
its own when it is a view, but reads and writes that of its parent.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import attrs
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

import tapeloom as tl
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression, constant, dtype_of, kind_of
from tapeloom_plugins.formulas.indexing import Index

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What each NumPy function does to stand-ins, by its name. `functions` fills it in."""
_METHODS = frozenset(
    "all any argmax argmin clip copy cumsum dot max mean min prod ravel repeat round "  # noqa: SIM905
    "squeeze std sum swapaxes take var".split()
)


class UntraceableError(TypeError):
    """Code did something with a stand-in that cannot be recorded."""


@attrs.define
class Session:
    """One run of an author's code on stand-ins.

    Attributes:
        precision: The dtype that floats appear to have.
        failure: The first thing that could not be recorded, even if the code caught the error.
    """

    precision: Any = np.float64
    failure: UntraceableError | None = None


session: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)


def refuse(message: str) -> NoReturn:
    """Raise the error for code that cannot be traced. `message` says what to write instead."""
    error, current = UntraceableError(message), session.get()
    if current is not None and current.failure is None:
        current.failure = error
    raise error


@attrs.frozen
class _Link:
    """How a view follows from its parent, and how a change to it is put back."""

    parent: "StandIn"
    down: Callable[[Expression], Expression]
    up: Callable[[Expression, Expression], Expression]


class StandIn(NDArrayOperatorsMixin):
    """An array whose contents are an expression.

    Args:
        contents: Its first contents.
        written: False for memory that must be assigned before it is read.
        read_only: If given, the name by which an attempt to change it is refused.
    """

    def __init__(self, contents: Expression, *, written: bool = True, read_only: str = "") -> None:
        self._contents, self._link = contents, None  # type: Expression, _Link | None
        self.shape, self._read_only, self._tracked = contents.shape, read_only, not written

    @functools.cached_property
    def _written(self) -> tl.Array:
        """A real array of flags, whose views share memory exactly as this array's views would."""
        return np.zeros(self.shape, bool)

    def _current(self) -> Expression:
        link = self._link
        return self._contents if link is None else link.down(link.parent._current())

    def _replace(self, contents: Expression) -> None:
        if self._link is None:
            self._contents = contents
        else:
            self._link.parent._replace(self._link.up(self._link.parent._current(), contents))

    @property
    def is_written(self) -> bool:
        """Whether every element has been given a value."""
        return not self._tracked or bool(self._written.all())

    @property
    def expression(self) -> Expression:
        """The contents as they are now."""
        if not self.is_written:
            refuse("it reads a buffer before it has filled it. Assign with `buffer[...] = value`")
        return self._current()

    def view(self, flags: tl.Array, down: Callable[..., Any], up: Callable[..., Any]) -> "StandIn":
        """Return what `down` makes of this, as a view if the same step made one of the `flags`."""
        if not np.may_share_memory(flags, self._written):
            return StandIn(down(self.expression))
        result = StandIn(down(self._current()), read_only=self._read_only)
        result._link, result._tracked, result._written = _Link(self, down, up), self._tracked, flags
        return result

    def assign(self, value: Any, where: Any = True) -> None:
        """Do `self[...] = value`, or change only the elements `where` a condition holds."""
        self._allow_writing()
        new = self._fitted(value, self.shape)
        if where is not True:
            new = operations.elementwise("where", expression_of(where), new, self._current())
        self._replace(operations.broadcast(new, self.shape))
        if self._tracked:
            self._written[...] = True

    def _allow_writing(self) -> None:
        if self._read_only:
            refuse(f"it changes {self._read_only}, which is read-only. Work on a copy")

    def _fitted(self, value: Any, shape: tl.Shape) -> Expression:
        new = operations.cast(expression_of(value), self._contents.kind)
        extra = max(0, new.ndim - len(shape))
        if set(new.shape[:extra]) == {1}:
            new = operations.reshape(new, new.shape[extra:])
        return operations.broadcast(new, shape)

    def _index(self, key: Any) -> Index:
        parts = key if isinstance(key, tuple) else (key,)
        parts = tuple(_known(part) if isinstance(part, StandIn) else part for part in parts)
        if any(isinstance(part, Expression) and part.kind == "b" for part in parts):
            refuse("a mask of values picks a number of elements that varies. Use xp.where")
        if not any(isinstance(part, Expression) for part in parts):
            np.broadcast_to(False, self.shape)[parts]  # For NumPy's own errors.
        return Index.parse(parts, self.ndim)

    def __getitem__(self, key: Any) -> "StandIn":
        index = self._index(key)
        if not index.is_basic:
            return StandIn(index.read(self.expression))
        flags = self._written[(*index.parts, ...)]
        result = self.view(flags, index.read, index.write)
        # One whole number for each axis gives a number, which is no view.
        return result if flags.ndim or key is ... else StandIn(result.expression)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, StandIn) and key.dtype.kind == "b":
            if np.size(value) != 1:
                refuse("a mask of values picks a number of elements that varies. Use xp.where")
            return self.assign(value, key.reshape(key.shape + (1,) * (self.ndim - key.ndim)))
        self._allow_writing()
        index, current = self._index(key), self._current()
        self._replace(index.write(current, self._fitted(value, index.read(current).shape)))
        if self._tracked and not any(isinstance(part, Expression) for part in index.parts):
            self._written[index.parts] = True
        return None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that the array will have."""
        return dtype_of(self._contents.kind, (session.get() or Session()).precision)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._contents.size

    @property
    def T(self) -> "StandIn":  # noqa: N802
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> "StandIn":  # noqa: N802
        """The array with its last two axes swapped."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def reshape(self, *shape: Any) -> "StandIn":
        """Return the same elements in another shape."""
        flags = self._written.reshape(*shape)
        return self.view(
            flags,
            lambda x: operations.reshape(x, flags.shape),
            lambda x, new: operations.reshape(new, x.shape),
        )

    def transpose(self, *axes: Any) -> "StandIn":
        """Return the array with its axes in another order."""
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        return self.view(
            self._written.transpose(order),
            lambda x: operations.transpose(x, order),
            lambda x, new: operations.transpose(new, np.argsort(order).tolist()),
        )

    def flatten(self) -> "StandIn":
        """Return a copy with one axis."""
        return StandIn(operations.reshape(self.expression, (self.size,)))

    def astype(self, dtype: Any, **_: Any) -> "StandIn":
        """Return a copy of another kind. All floats count as one type."""
        return StandIn(operations.cast(self.expression, kind_of(dtype)))

    def fill(self, value: Any) -> None:
        """Set every element."""
        self.assign(value)

    def __getattr__(self, name: str) -> Any:
        if name in ("item", "tolist", "get"):
            return self._as_python
        if name not in _METHODS:
            raise AttributeError(f"an array's `{name}` cannot be traced. Use xp's functions")
        return functools.partial(FUNCTIONS[name], self)

    def __len__(self) -> int:
        return len(self._written)

    def __iter__(self) -> Iterator["StandIn"]:
        return (self[position] for position in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (target,) = options.pop("out", (None,))
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        options.pop("casting", None)
        where = options.pop("where", True) if target is not None else True
        if method == "__call__" and (dtype := options.pop("dtype", None)) is not None:
            inputs = tuple(stand_in(operand).astype(dtype) for operand in inputs)
        return deliver(self._apply(name, inputs, options), target, where)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return self._apply(function.__name__, inputs, options)

    def _apply(self, name: str, inputs: Any, options: dict[str, Any]) -> Any:
        if name not in FUNCTIONS:
            refuse(f"the function `{name}` cannot be traced. Write it with simpler ones")
        return FUNCTIONS[name](*inputs, **options)

    def _as_python(self) -> Any:
        if (number := self.expression.number) is None or self.size != 1:
            refuse(
                "it turns an array into a Python number, which has no gradient. Keep it an array, "
                "and use xp's functions in place of math's"
            )
        return number

    def __bool__(self) -> bool:
        if self.expression.number is None:
            refuse(
                "a Python `if`, `and`, `or`, `min` or `max` depends on an array's values. "
                "Use xp.where(condition, a, b), & and |, or xp.minimum and xp.maximum"
            )
        return bool(self._as_python())

    def __float__(self) -> float:
        return float(self._as_python())

    def __int__(self) -> int:
        return int(self._as_python())

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refuse(
            "it turns a traced array into a plain one, which has no gradient. Use xp.stack to "
            "join arrays, xp.zeros to make one to assign to, and xp's functions on it"
        )

    def __repr__(self) -> str:
        return f"StandIn({self.shape}, {self.dtype})"


def _known(index: StandIn) -> Any:
    """Return an index as a NumPy array if it is a constant, and otherwise as an expression."""
    source = operations.unbroadcast(index.expression)
    known = source.operation == "constant"
    return np.broadcast_to(source.value, index.shape) if known else index.expression


def expression_of(value: Any) -> Expression:
    """Return the expression for a stand-in, a number, an array, or a sequence of those."""
    if isinstance(value, StandIn):
        return value.expression
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        return expression_of(FUNCTIONS["stack"](value))
    return value if isinstance(value, Expression) else constant(value)


def stand_in(value: Any) -> StandIn:
    """Return `value` itself if it is a stand-in, and otherwise a new one."""
    return value if isinstance(value, StandIn) else StandIn(expression_of(value))


def deliver(result: Any, out: Any, where: Any = True) -> StandIn:
    """Return a function's result, after putting it in the function's `out` if it has one."""
    if out is None:
        return stand_in(result)
    if not isinstance(out, StandIn):
        refuse("it puts a traced result in a plain array. Make that array with xp.zeros")
    out.assign(result, where)
    return out
