"""Symbolic tensors: what a user wires layers with, before there is a graph.

A tensor carries its spec, in which each axis that follows the inputs' free axes is a `Size`.
A plugin turns its operators and array methods into layer calls.
"""

import contextvars
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import DTypeLike

from tapeloom._base.errors import UsageError
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import NonNegative, checked
from tapeloom._graph.bounds import Bounds, as_bounds, check_bounds, check_within
from tapeloom._graph.call import Shape, Spec
from tapeloom._graph.node import Node, Use
from tapeloom._graph.sizes import Size
from tapeloom._plugins.services import service

Axes: TypeAlias = tuple[int | str | None, ...]

_DEFAULTS = (("order", "C"), ("device", None))
_order = itertools.count()
_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


class TensorMaths(Protocol):
    def __call__(self, name: str, /, *arguments: Any, **options: Any) -> Any: ...


def _wire(function: str, /, *arguments: object, **options: object) -> Any:
    return service(TensorMaths)(function, *arguments, **options)


class _Method(Protocol):
    """A method that gives a tensor for a tensor, a tracer for a tracer, and so on."""

    def __get__(self, x: "Symbolic[_Result]", owner: type, /) -> Callable[..., _Result]: ...

    def __call__(self, x: "Symbolic[_Result]", /, *rest: object, **options: object) -> _Result: ...


def _method(function: str) -> _Method:
    def method(self: "Symbolic[Any]", /, *arguments: object, **options: object) -> Any:
        return self._apply(function, self, *arguments, **options)

    method.__doc__ = f"Record NumPy's `{function}`."
    return method


def _reflected(function: str) -> Callable[..., "Tensor"]:
    return lambda self, other: _wire(function, other, self)


def _augmented(function: str) -> Callable[..., "Tensor"]:
    return lambda self, other: _wire("augmented", self, _wire(function, self, other))


class Symbolic(Generic[_Result]):
    """The base of whatever stands for an array, and records what is done to it."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int | str | None, ...]: ...

    def _apply(self, name: str, /, *arguments: object, **options: object) -> Any:
        """Record NumPy's function of this name, such as `linalg.solve` or `add.reduce`."""
        return _wire(name, *arguments, **options)

    def _activated(self, activation: Any, owner: Any, xp: object) -> Any:
        """Apply the `forward` of the class `owner` so that its gradient is that class's slope."""
        return self._apply("activate", self, activation, owner)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        (options["out"],) = options.get("out", (None,))
        options.pop("casting", None)
        if method == "__call__" and (dtype := options.pop("dtype", None)) is not None:
            inputs = tuple(
                self._apply("astype", x, dtype) if isinstance(x, Symbolic) else np.asarray(x, dtype)
                for x in inputs
            )
        return self._apply(name, *inputs, **options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: tuple[object, ...],
        options: Mapping[str, object],
    ) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        # NumPy passes these defaults on from calls such as `np.ones(shape, like=x)`.
        given = dict(pair for pair in options.items() if pair not in _DEFAULTS)
        return self._apply(name, *arguments, **given)

    sum, mean, var, std = _method("sum"), _method("mean"), _method("var"), _method("std")
    max, min, any, all = _method("max"), _method("min"), _method("any"), _method("all")
    argmax, argmin = _method("argmax"), _method("argmin")
    prod, cumsum, dot = _method("prod"), _method("cumsum"), _method("dot")
    flatten, ravel = _method("flatten"), _method("ravel")
    swapaxes, squeeze = _method("swapaxes"), _method("squeeze")
    clip, astype, copy = _method("clip"), _method("astype"), _method("copy")
    round, repeat, take = _method("round"), _method("repeat"), _method("take")
    trace, diagonal, fill = _method("trace"), _method("diagonal"), _method("fill")
    cumprod, conj, conjugate = _method("cumprod"), _method("conjugate"), _method("conjugate")
    real, imag = property(_method("real")), property(_method("imag"))

    def reshape(self, *shape: object, **options: object) -> _Result:
        """Record NumPy's `reshape`."""
        return _method("reshape")(self, *(shape if len(shape) <= 1 else [shape]), **options)

    def transpose(self, *axes: object) -> _Result:
        """Record NumPy's `transpose`."""
        return _method("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> _Result:  # noqa: N802
        """The same with its axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> _Result:  # noqa: N802
        """The same with its last two axes swapped."""
        return self.swapaxes(-1, -2)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)


def stop_gradient(x: _Value) -> _Value:
    """Return `x` with a slope of 0. It may be a tensor, or an array in a forward pass."""
    return x._apply("stop", x) if isinstance(x, Symbolic) else x


class Maths(Symbolic["Tensor"]):
    """The base of inputs, parameters and tensors, on which NumPy's maths adds nodes.

    `==` tells whether two are the same object. To compare their values, use `np.equal`.
    """

    __slots__ = ()

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _method("power"), _reflected("power")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __and__, __rand__ = _method("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _method("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _method("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("absolute"), _method("invert")
    __getitem__, __array__ = _method("getitem"), _method("asarray")
    __setitem__, __len__ = _method("setitem"), _method("len")
    size = property(_method("size"))
    __iadd__, __isub__, __imul__ = map(_augmented, ("add", "subtract", "multiply"))
    __itruediv__, __ifloordiv__ = map(_augmented, ("divide", "floor_divide"))
    __imod__, __ipow__, __imatmul__ = map(_augmented, ("remainder", "power", "matmul"))
    __iand__, __ior__, __ixor__ = map(_augmented, ("bitwise_and", "bitwise_or", "bitwise_xor"))

    def __bool__(self) -> bool:
        return bool(_wire("bool", self))

    def __iter__(self) -> Iterator["Tensor"]:
        rows: tuple[Tensor, ...] = _wire("unstack", self)
        return iter(rows)


def _axes(value: object) -> object:
    return checked("An input's shape", value, tuple[NonNegative[int] | str | None, ...] | None)


def _dtype_name(value: DTypeLike | None) -> str | None:
    try:
        if value is None or np.dtype(value).kind in "biuf":
            return None if value is None else np.dtype(value).name
    except TypeError:
        pass
    raise UsageError(f"An input's dtype must be a real type such as 'int64', but got {value!r}.")


@attrs.frozen(eq=False)
class Input(Maths, Picklable):
    """A value that the caller supplies.

    Attributes:
        name: Its key where a model has several inputs.
        shape: Sizes and free axes. Free axes of one name must agree; None is an unnamed one.
        dtype: By default the model's floating-point type. Use `"int64"` for token ids.
    """

    name: str
    shape: Axes = attrs.field(converter=_axes)
    dtype: str | None = attrs.field(default=None, converter=_dtype_name)

    def __attrs_post_init__(self) -> None:
        checked("An input's name", self.name, str)

    def spec(self, dtype: DTypeLike = "float32") -> Spec:
        """Return the spec with a `Size` for each free axis. `dtype` is the model's."""
        shape = [
            axis if isinstance(axis, int) else Size.axis(axis, f"{self.name}.shape[{at}]")
            for at, axis in enumerate(self.shape)
        ]
        return Spec((), self.dtype or dtype).with_shape(*shape)


def _sizes(value: Sequence[int]) -> Shape:
    if type(value) is tuple and set(map(type, value)) == {int} and min(value) >= 0:
        return value  # Each binding declares every parameter again, so this is worth having quick.
    for size in value if isinstance(value, tuple | list) else ():
        if isinstance(size, Size):
            operator.index(size)  # It raises the error for a size that is free.
    return checked("A parameter's shape", value, tuple[NonNegative[int], ...])  # type: ignore[no-any-return]


@attrs.frozen(eq=False)
class Parameter(Maths, Picklable):
    """An array that a model owns. Any number of nodes can use one.

    Attributes:
        shape: Its fixed shape.
        initial: An initializer or its name, a number, or an array.
        name: By default `node.role`, after its first use.
        trainable: If false, only a plan that names it in `train_only` trains it.
        statistic: Whether its layer updates it through `call.updates`, and no optimizer does.
        bounds: (low, high), each a number or an array, which may be infinite. Training and
            estimation keep every element within them.
    """

    shape: Shape = attrs.field(converter=_sizes)
    initial: Any = attrs.field(default=0.0, repr=False)
    name: str | None = attrs.field(default=None, kw_only=True)
    trainable: bool = attrs.field(default=True, kw_only=True)
    statistic: bool = attrs.field(default=False, kw_only=True)
    bounds: Bounds | None = attrs.field(default=None, kw_only=True, converter=as_bounds, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.bounds:
            label = f"The parameter {self.name!r}" if self.name else "A parameter"
            check_bounds(label, self.bounds, self.shape)
            if isinstance(self.initial, int | float | list | tuple | np.ndarray | np.generic):
                check_within(label, self.initial, self.bounds)

    @property
    def dtype(self) -> None:
        """None, which stands for the model's floating-point type."""

    def share(
        self, *, transposed: bool = False, gradient_scale: float | Literal["1/sqrt(uses)"] = 1.0
    ) -> "Shared":
        """Return this parameter for a call's `parameters`, transposed or its gradient scaled."""
        scale = checked("gradient_scale", gradient_scale, float | Literal["1/sqrt(uses)"])
        return Shared(self, Use("", bool(transposed), scale))


@attrs.frozen
class Shared:
    """A parameter together with how one node uses it, as `Parameter.share` returns it."""

    source: "Operand"
    use: Use = attrs.Factory(lambda: Use(""))


@attrs.define(eq=False)
class Scope:
    """A layer call, of a composite or not, that will get a name when the graph is built.

    Until then, `label` holds its layer and stands for it in errors.
    """

    label: Node
    name: str | None
    parent: "Scope | None"
    parameters: dict[str, Any]
    inputs: tuple["Operand | None", ...] = ()
    output_count: int = 0
    batch_axes: dict[int, int] = attrs.Factory(dict)
    one_at_a_time: bool = False
    order: int = attrs.Factory(lambda: next(_order))

    def __attrs_post_init__(self) -> None:
        for x in (*self.inputs, *(getattr(use, "source", use) for use in self.parameters.values())):
            if isinstance(x, Tensor):
                x._readers.add(self)


@attrs.frozen(eq=False, repr=False)
class Tensor(Maths):
    """An output of a layer call. It has a shape but no values: those come when a model runs."""

    _origin: Scope
    _index: int
    _spec: Spec
    _readers: weakref.WeakSet[Scope] = attrs.field(factory=weakref.WeakSet, init=False)

    @property
    def shape(self) -> Axes:
        """Sizes, names of free axes, and None for an axis that is derived from free ones."""
        return self._spec.axes

    @property
    def dtype(self) -> str | None:
        """The name of its type, or None for the model's floating-point type."""
        return None if self._spec.dtype == np.float32 else self._spec.dtype.name

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters of the node that gives this tensor, by role, for sharing."""
        return {role: shared.source for role, shared in self._origin.parameters.items()}

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, from {self._origin.label.layer!r})"


Operand: TypeAlias = Input | Parameter | Tensor
current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


@attrs.frozen(eq=False)
class Borrowed(Parameter):
    """Another model's parameter, made inside a composite layer and named under it.

    In one graph, all those with the same `owner` and `name` are one parameter: the first.
    """

    owner: object = attrs.field(kw_only=True, repr=False)
    _within: Scope | None = attrs.field(init=False, factory=current_scope.get, repr=False)


def mark_batch(tensor: Tensor, axis: int, *, one_at_a_time: bool = False) -> None:
    """Give a graph that uses `tensor` its `output_batch_axes` and `one_at_a_time`."""
    tensor._origin.batch_axes[tensor._index] = axis
    tensor._origin.one_at_a_time |= one_at_a_time


def overwrite(tensor: Tensor, new: Tensor) -> None:
    """Give a tensor another's value from now on. The calls that have read it keep the old one."""
    old = Tensor(tensor._origin, tensor._index, tensor._spec)
    for call in tensor._readers:
        call.inputs = tuple(old if x is tensor else x for x in call.inputs)
        for role, use in call.parameters.items():
            if isinstance(use, Shared) and use.source is tensor:
                call.parameters[role] = Shared(old, use.use)
    tensor._readers.clear()
    for name in ("_origin", "_index", "_spec"):
        object.__setattr__(tensor, name, getattr(new, name))


def is_newer(tensor: Tensor, other: Tensor) -> bool:
    """Whether a tensor's value was wired after another's."""
    return tensor._origin.order > other._origin.order


def spec_of(operand: object, reader: object = "Maths") -> Spec:
    """Return an operand's spec. The model's precision is not chosen yet, so floats are float32."""
    if isinstance(operand, Input):
        spec = operand.spec()
        return Spec(spec.shape, "float32") if spec.dtype.kind == "f" else spec
    if isinstance(operand, Parameter):
        return Spec(operand.shape, "float32")
    if isinstance(operand, Tensor):
        return operand._spec
    raise UsageError(
        f"{reader} takes Inputs, Parameters or other layers' outputs, each as its own argument, "
        f"but got {type(operand).__name__}. To compute on arrays, build a Model and call predict."
    )
