"""Symbolic tensors: what a user wires layers with, before there is a graph.

A tensor carries its spec, in which each axis that follows the inputs' free axes is a `Size`.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

from tapeloom._base.errors import UsageError, suggest
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import NonNegative, checked
from tapeloom._graph import conditions
from tapeloom._graph.call import Shape, Site, Spec
from tapeloom._graph.graph import Node, Use
from tapeloom._graph.maths import Maths
from tapeloom._graph.shapes import fold, place
from tapeloom._graph.sizes import Size, free_axes

if TYPE_CHECKING:
    from tapeloom._graph.layer import Layer

Axes: TypeAlias = tuple[int | str | None, ...]

_LARGEST_FOLD = 4096  # Larger constants are computed when the model is bound, and only then.
_order = itertools.count()


def _axes(value: Any) -> Any:
    return checked("An input's shape", value, tuple[NonNegative[int] | str | None, ...] | None)


def _dtype_name(value: Any) -> str | None:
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
    """

    shape: Shape = attrs.field(converter=_sizes)
    initial: Any = attrs.field(default=0.0, repr=False)
    name: str | None = attrs.field(default=None, kw_only=True)
    trainable: bool = attrs.field(default=True, kw_only=True)
    statistic: bool = attrs.field(default=False, kw_only=True)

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
    """A layer call, of a composite or not, that will get a name when the graph is built."""

    layer: "Layer"
    name: str | None
    parent: "Scope | None"
    parameters: dict[str, Any]
    inputs: tuple["Operand | None", ...] = ()
    output_count: int = 0
    batch_axes: dict[int, int] = attrs.Factory(dict)
    one_at_a_time: bool = False
    order: int = attrs.Factory(lambda: next(_order))


@attrs.frozen(eq=False, repr=False)
class Tensor(Maths):
    """An output of a layer call. It has a shape but no values: those come when a model runs."""

    _origin: Scope
    _index: int
    _spec: Spec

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
        return f"Tensor({self.shape}, from {self._origin.layer!r})"


Operand: TypeAlias = Input | Parameter | Tensor
_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


@attrs.frozen(eq=False)
class Borrowed(Parameter):
    """Another model's parameter, made inside a composite layer and named under it.

    In one graph, all those with the same `lender` and `name` are one parameter: the first.
    """

    lender: object = attrs.field(kw_only=True, repr=False)
    _within: Scope | None = attrs.field(init=False, factory=_scope.get, repr=False)


def mark_batch(tensor: Tensor, axis: int, *, one_at_a_time: bool = False) -> None:
    """Give a graph that uses `tensor` its `output_batch_axes` and `one_at_a_time`."""
    tensor._origin.batch_axes[tensor._index] = axis
    tensor._origin.one_at_a_time |= one_at_a_time


def origin_of(tensor: Tensor) -> tuple["Layer", tuple[Operand | None, ...]]:
    """Return the layer that gives a tensor, and the inputs that it was called on."""
    return tensor._origin.layer, tensor._origin.inputs


@contextlib.contextmanager
def scope(layer: "Layer", name: str | None, parameters: Mapping[str, Any]) -> Iterator[None]:
    """Name the calls in the block as parts of a composite layer."""
    current = Scope(layer, name, _scope.get(), _inherited(name) | dict(parameters))
    token = _scope.set(current)
    try:
        yield
    finally:
        _scope.reset(token)
    if current.parameters:
        raise UsageError(f"{type(layer).__name__} has no parameters {list(current.parameters)}.")


def connect(
    layer: "Layer", inputs: Sequence[Operand | None], name: str | None, given: Mapping[str, Any]
) -> Tensor | tuple[Tensor, ...]:
    """Check a layer against its inputs, declare its parameters and return its outputs."""
    # Values have no names yet, but a layer that is folded may look for one for each input.
    read = tuple(None if item is None else f"input_{at}" for at, item in enumerate(inputs))
    label = Node(checked("A node's name", name, str | None) or "A node", layer, read, ())
    site = place(label, [None if x is None else spec_of(x, label) for x in inputs], "float32")
    declared = _declared_parameters(site)
    uses = {role: Shared(parameter) for role, parameter in declared.items()}
    for role, source in (_inherited(name) | dict(given)).items():
        if role not in declared:
            raise UsageError(f"{label} has no parameter {role!r}. {suggest(role, declared)}")
        uses[role] = shared = source if isinstance(source, Shared) else Shared(source)
        spec_of(shared.source, label)
        shape = shared.source.shape[:: -1 if shared.use.transposed else 1]
        if shape != declared[role].shape:
            raise UsageError(
                f"{label} needs a {role} of shape {declared[role].shape}, but got {shape}. "
                "For tied weights, use parameter.share(transposed=True)."
            )
    origin = Scope(layer, name, _scope.get(), uses, tuple(inputs), len(site.outputs))
    specs = site.outputs if uses else fold(site, _LARGEST_FOLD) or site.outputs
    tensors = tuple(Tensor(origin, index, spec) for index, spec in enumerate(specs))
    return tensors[0] if len(tensors) == 1 else tensors


def _declared_parameters(site: Site) -> dict[str, Parameter]:
    """Return a layer's parameters, which must have one shape at all sizes at which it can run."""
    layer = site.node.layer
    with contextlib.suppress(UsageError, TypeError):
        return conditions.cases(lambda: layer.parameters(*site.inputs))[0].result
    # An axis such as that of `x[:, :2]` is fixed but for short inputs, which a binding refuses.
    axes = free_axes(size for spec in site.inputs if spec for size in spec.sizes)
    short, long = (
        layer.parameters(*(spec and spec.at(dict.fromkeys(axes, size)) for spec in site.inputs))
        for size in (224, 1024)
    )
    for role, parameter in long.items():
        if parameter.shape != short[role].shape:
            raise UsageError(
                f"{site.node} cannot size its {role} from an input of shape "
                f"{site.inputs[0].shape}. If that axis is the features, give it a fixed size in "
                "the Input. If it is time, move the channels with swapaxes or axis=."
            )
    return long


def _inherited(name: str | None) -> dict[str, Any]:
    """Take from the enclosing composite the parameters that were given for the part `name`."""
    outer, prefix = _scope.get(), f"{name}."
    if outer is None:
        return {}
    keys = [key for key in outer.parameters if key.startswith(prefix)]
    return {key.removeprefix(prefix): outer.parameters.pop(key) for key in keys}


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
