"""Symbolic tensors: what a user wires layers with, before there is a graph.

Shape rules only ever see whole numbers. To learn how an output depends on free axes, a tensor
carries its spec at several trial sizes: an axis that comes out the same in all of them is fixed.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs
import numpy as np

from tapeloom._base.errors import UsageError, suggest
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import NonNegative, checked
from tapeloom._graph.call import Shape, Site, Spec
from tapeloom._graph.graph import Node, Use
from tapeloom._graph.maths import Maths
from tapeloom._graph.shapes import fold, place

if TYPE_CHECKING:
    from tapeloom._graph.layer import Layer

Axes: TypeAlias = tuple[int | str | None, ...]
Trials: TypeAlias = tuple[Spec | None, ...]

# Small and large, so that a layer with a least or a greatest size still passes two trials.
TRIAL_SIZES = (64, 32, 1024, 224, 3, 2)
_LARGEST_TRIAL_FOLD = 4096
_order = itertools.count()


class _FreeAxis(int):
    """A trial size that shows as its axis's name."""

    name: str | None

    def __repr__(self) -> str:
        return repr(self.name)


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

    def at(self, size: int, dtype: Any = "float32") -> Spec:
        """Return the spec with every free axis at `size`."""
        shape = []
        for axis in self.shape:
            if not isinstance(axis, int):
                free = _FreeAxis(size)
                free.name, axis = axis, free
            shape.append(axis)
        return Spec(tuple(shape), self.dtype or dtype)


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
    _trials: Trials

    @property
    def shape(self) -> Axes:
        """Sizes, names of free axes, and None for an axis that is derived from free ones."""
        return tuple(
            sizes[0].name
            if isinstance(sizes[0], _FreeAxis)
            else (sizes[0] if len(set(sizes)) == 1 else None)
            for sizes in zip(*(spec.shape for spec in self._trials if spec), strict=False)
        )

    @property
    def dtype(self) -> str | None:
        """The name of an integer or boolean type, or None for floating point."""
        dtype = next(spec.dtype for spec in self._trials if spec)
        return None if dtype.kind == "f" else dtype.name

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
    sites = _trial_sites(label, inputs)
    passed = [site for site in sites if site is not None]
    declared = layer.parameters(*passed[0].inputs)
    for role, parameter in layer.parameters(*passed[-1].inputs).items():
        if parameter.shape != declared[role].shape:
            raise UsageError(
                f"{label} cannot size its {role} from an input of shape "
                f"{passed[0].inputs[0].shape}. Give that axis a fixed size in the Input."
            )
    uses = {role: Shared(parameter) for role, parameter in declared.items()}
    for role, source in (_inherited(name) | dict(given)).items():
        if role not in declared:
            raise UsageError(f"{label} has no parameter {role!r}. {suggest(role, declared)}")
        uses[role] = shared = source if isinstance(source, Shared) else Shared(source)
        _trials_of(label, shared.source)
        shape = shared.source.shape[:: -1 if shared.use.transposed else 1]
        if shape != declared[role].shape:
            raise UsageError(
                f"{label} needs a {role} of shape {declared[role].shape}, but got {shape}. "
                "For tied weights, use parameter.share(transposed=True)."
            )
    origin = Scope(layer, name, _scope.get(), uses, tuple(inputs), len(passed[0].outputs))
    results = [site and site.outputs for site in sites] if uses else _folded(sites)
    tensors = tuple(
        Tensor(origin, index, tuple(specs[index] if specs else None for specs in results))
        for index in range(origin.output_count)
    )
    return tensors[0] if len(tensors) == 1 else tensors


def _folded(sites: list[Site | None]) -> list[tuple[Spec, ...] | None]:
    """Return each trial's outputs, with their values where those can be computed now."""
    results: list[tuple[Spec, ...] | None] = []
    errors = []
    for site in sites:
        try:
            results.append((fold(site, _LARGEST_TRIAL_FOLD) or site.outputs) if site else None)
        except UsageError as error:  # An index may be out of range at a small trial size alone.
            results.append(site.outputs if site else None)
            errors.append(error)
    if len(errors) == len(sites) - sites.count(None):
        raise errors[0]
    return results


def _inherited(name: str | None) -> dict[str, Any]:
    """Take from the enclosing composite the parameters that were given for the part `name`."""
    outer, prefix = _scope.get(), f"{name}."
    if outer is None:
        return {}
    keys = [key for key in outer.parameters if key.startswith(prefix)]
    return {key.removeprefix(prefix): outer.parameters.pop(key) for key in keys}


def _trials_of(label: Node, operand: Any) -> Trials:
    if isinstance(operand, Input):
        trials = [operand.at(size) for size in TRIAL_SIZES]
        # The model's precision is not chosen yet, so all floats count as one type here.
        return tuple(Spec(s.shape, "float32") if s.dtype.kind == "f" else s for s in trials)
    if isinstance(operand, Parameter):
        return (Spec(operand.shape, "float32"),) * len(TRIAL_SIZES)
    if isinstance(operand, Tensor):
        return operand._trials
    raise UsageError(
        f"{label} takes Inputs, Parameters or other layers' outputs, each as its own argument, "
        f"but got {type(operand).__name__}. To compute on arrays, build a Model and call predict."
    )


def _trial_sites(label: Node, inputs: Sequence[Operand | None]) -> list[Site | None]:
    columns = {at: _trials_of(label, item) for at, item in enumerate(inputs) if item is not None}
    sites: list[Site | None] = [None] * len(TRIAL_SIZES)
    errors = []
    for trial in range(len(TRIAL_SIZES)):
        if all(column[trial] is not None for column in columns.values()):
            specs = [columns[at][trial] if at in columns else None for at in range(len(inputs))]
            try:
                sites[trial] = place(label, specs, "float32")
            except UsageError as error:
                errors.append(error)
    if not any(sites):
        raise errors[0] if errors else UsageError(f"{label} has inputs of conflicting sizes.")
    return sites
