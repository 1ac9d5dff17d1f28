"""Running an author's forward code on stand-ins, to get the formula that it computes."""

import contextlib
import contextvars
import functools
import itertools
import sysconfig
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.arranging import xp
from tapeloom_plugins.formulas.expressions import (
    Draw,
    Expression,
    Opaque,
    in_order,
    kind_of,
    leaf,
    make,
    substitute,
)
from tapeloom_plugins.formulas.overriding import fields_of, overriding
from tapeloom_plugins.formulas.stand_ins import (
    Session,
    StandIn,
    deliver,
    expression_of,
    refuse,
    session,
)

_Component = TypeVar("_Component")
_Result = TypeVar("_Result")
_NOT_THE_AUTHORS = (
    *(str(Path(file).parent) for file in (__file__, tl.__file__, np.__file__)),
    str(Path(sysconfig.get_path("stdlib"), "contextlib.py")),
)


class TraceError(tl.UsageError):
    """An author's code cannot be traced. The message has its file and line."""

    method = cause = ""
    """Parts of the message: the code's name, and a sentence on where it fails and why."""


@attrs.frozen
class Formula:
    """What some code computes.

    Attributes:
        outputs: Expressions by name. Their leaves are named after the arrays that they stand for.
        differentiated: The names of the outputs that are given a gradient.
        wanted: The names of the leaves that need one.
    """

    outputs: Mapping[str, Expression]
    differentiated: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()

    @functools.cached_property
    def leaves(self) -> dict[str, Expression]:
        """The leaves that the outputs depend on, by name."""
        return {n.setting: n for n in in_order(self.outputs.values()) if n.operation == "leaf"}

    @property
    def key(self) -> Hashable:
        """A value that is equal for two formulas exactly if they compute the same."""
        return tuple(self.outputs.items()), self.differentiated, self.wanted

    @classmethod
    def from_key(cls, key: Any) -> "Formula":
        """Undo `key`."""
        outputs, differentiated, wanted = key
        return cls(dict(outputs), differentiated, wanted)


def gradient_name(name: str) -> str:
    """Return the name of the array that holds the gradient of the array `name`."""
    return f"gradient of {name}"


def has_own_slope(activation: tl.Activation) -> bool:
    """Whether an activation's derivative is written by hand."""
    return type(activation).slope is not tl.Activation.slope


is_kept_whole = contextvars.ContextVar("is_kept_whole", default=has_own_slope)
"""The test for an activation that is recorded as one operation, and not traced."""

_remembered: dict[int, dict[Hashable, Any]] = {}


def remembered(component: object, key: Hashable, compute: Callable[[], _Result]) -> _Result:
    """Return what `compute` gave for this very object and key, for as long as the object lives."""
    if (own := _remembered.get(id(component))) is None:
        own = _remembered[id(component)] = {}
        weakref.finalize(component, _remembered.pop, id(component), None)
    if key not in own:
        own[key] = compute()
    return own[key]  # type: ignore[no-any-return]


def _traced(
    method: Callable[..., Any], precision: Any, run: Callable[[], dict[str, Expression]]
) -> dict[str, Expression]:
    """Return what `run`, which calls the author's `method`, records. It must do so every time."""
    with _explaining(method, Session(precision)):
        outputs = run()
        if run() != outputs:
            refuse(
                "it computes something else each time that it runs. Draw random numbers from "
                "call.random, not from a global generator, and keep no state outside the call"
            )
    return outputs


@contextlib.contextmanager
def _explaining(method: Callable[..., Any], current: Session) -> Iterator[None]:
    """Turn any failure into an error that names the author's line."""
    token = session.set(current)
    try:
        with np.errstate(all="ignore"):
            yield
        if current.failure is not None:
            raise current.failure
    except Exception as caught:
        error = current.failure or caught
        frames = traceback.extract_tb(error.__traceback__)
        code = getattr(method, "__code__", None)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_AUTHORS)]
        if code and not code.co_filename.startswith(str(Path(__file__).parents[1])):
            # Skip libraries that the author calls. A built-in, though, calls the author.
            own = [frame for frame in own if frame.filename == code.co_filename] or own
        if own:
            place = f"{own[-1].filename}, line {own[-1].lineno}"
            place += f" (`{own[-1].line}`)" if own[-1].line else ""
        else:
            place = f"{code.co_filename}, line {code.co_firstlineno}" if code else "its code"
        reason = str(error) if current.failure else f"it raises {type(error).__name__}: {error}"
        name = getattr(method, "__qualname__", str(method))
        cause = f"At {place}, {reason.rstrip('.')}."
        failure = TraceError(
            f"{name} cannot be traced, so its gradient cannot be derived. {cause} Or write its "
            "backward pass by hand."
        )
        failure.method, failure.cause = name, cause
        raise failure from error
    finally:
        session.reset(token)


def _shielded(component: _Component) -> _Component:
    """Return the component with each activation that `is_kept_whole` recorded as a whole."""

    def shield(value: Any) -> Any:
        if type(value) in (tuple, list) and any(shield(item) is not item for item in value):
            return type(value)(map(shield, value))
        if not isinstance(value, tl.Activation):
            return value
        if not is_kept_whole.get()(value):
            return _shielded(value)

        def forward(_: Any, x: Any) -> StandIn:
            x = expression_of(x)
            return StandIn(operations.elementwise("activate", x, setting=Opaque(value)))

        return overriding(value, forward=forward, slope=value.slope)

    fields = fields_of(component)
    changed = {name: new for name, old in fields.items() if (new := shield(old)) is not old}
    if not changed:
        return component
    copy: _Component = object.__new__(type(component))
    for name, value in (fields | changed).items():
        object.__setattr__(copy, name, value)
    return copy


def _given(name: str, shape: tl.Shape, dtype: Any = float) -> Any:
    return StandIn(leaf(name, shape, kind_of(dtype)), read_only=f"its {name}")


def _filled(arrays: Mapping[str, Any]) -> dict[str, Expression]:
    for name, array in arrays.items():
        if not (isinstance(array, StandIn) and array.is_written):
            refuse(f"it leaves some of its {name} unassigned. Assign with `array[...] = value`")
    return {name: array.expression for name, array in arrays.items()}


class _Generator:
    """The `call.random` of traced code. It records each draw, to be made anew in each pass."""

    def __init__(self) -> None:
        self._order = itertools.count()

    def _draw(self, method: str, *arguments: Any, out: Any = None, **options: Any) -> StandIn:
        if any(isinstance(given, StandIn) for given in (*arguments, *options.values())):
            refuse("a draw's settings must be plain numbers. Scale and shift a standard draw")
        if out is not None and not arguments:
            options["size"] = out.shape
        sample = np.asarray(getattr(np.random.default_rng(0), method)(*arguments, **options))
        draw = Draw(next(self._order), method, arguments, tuple(options.items()))
        return deliver(make("random", (), sample.shape, kind_of(sample.dtype), draw), out)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        shape = np.broadcast_shapes(np.shape(loc), np.shape(scale)) if size is None else size
        return loc + scale * self._draw("standard_normal", shape)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        shape = np.broadcast_shapes(np.shape(low), np.shape(high)) if size is None else size
        return low + (high - low) * self._draw("random", shape)

    def __getattr__(self, method: str) -> Callable[..., StandIn]:
        return functools.partial(self._draw, method)


class _Call(tl.Call):
    """A call whose arrays are stand-ins."""

    @functools.cached_property
    def random(self) -> Any:
        return _Generator()

    def sum_across_ranks(self, array: tl.Array) -> None:
        refuse("a sum across ranks cannot be traced")


def _stand_in_call(layer: tl.Layer, site: tl.Site) -> Any:
    inputs = [
        spec
        and (
            spec.value
            if at in layer.value_inputs
            else _given(f"input {at}", spec.shape, spec.dtype)
        )
        for at, spec in enumerate(site.inputs)
    ]
    declared = layer.parameters(*site.inputs) if site.updating else {}
    return _Call(
        xp,
        site,
        tuple(inputs),
        tuple(xp.empty(spec.shape, spec.dtype) for spec in site.outputs),
        {role: _given(f"parameter {role}", spec.shape) for role, spec in site.parameters.items()},
        {
            name: xp.empty(request.shape, request.dtype or site.outputs[0].dtype)
            for name, request in layer.scratch(site).items()
        },
        {role: _given(f"state {role}", spec.shape) for role, spec in site.state.items()},
        {role: xp.empty(spec.shape) for role, spec in site.state.items()},
        {role: xp.empty(each.shape) for role, each in declared.items() if each.statistic},
        input_gradients=(None,) * len(inputs),
    )


def arrays_of(call: tl.Call) -> dict[str, tl.Array]:
    """Return a call's arrays and gradients under the names that its formula uses."""
    named: dict[str, Any] = {
        **{f"input {at}": array for at, array in enumerate(call.inputs)},
        **{f"parameter {role}": array for role, array in call.parameters.items()},
        **{f"state {role}": array for role, array in call.state.items()},
        **_results_of(call),
    }
    for family, gradients in (
        ("input", dict(enumerate(call.input_gradients))),
        ("output", dict(enumerate(call.output_gradients))),
        ("parameter", call.parameter_gradients),
    ):
        named |= {gradient_name(f"{family} {key}"): array for key, array in gradients.items()}
    return {name: array for name, array in named.items() if array is not None}


def _results_of(call: tl.Call) -> dict[str, tl.Array]:
    return {
        **{f"output {at}": array for at, array in enumerate(call.outputs)},
        **{f"next state {role}": array for role, array in call.next_state.items()},
        **{f"update of {role}": array for role, array in call.updates.items()},
    }


def precision_of(site: tl.Site) -> np.dtype[Any]:
    """Return the dtype in which a site's floats are computed."""
    specs = [*site.outputs, *site.parameters.values(), *site.inputs]
    return next((s.dtype for s in specs if s and s.dtype.kind == "f"), np.dtype(np.float32))


def _wanted(site: tl.Site) -> tuple[str, ...]:
    node = site.node
    inputs = [at for at, name in enumerate(node.inputs) if name in site.wanted]
    return (
        *(f"input {at}" for at in inputs if at not in node.layer.constant_inputs),
        *(f"parameter {role}" for role, use in node.parameters.items() if use.name in site.wanted),
    )


def trace_layer(
    layer: tl.Layer,
    site: tl.Site,
    owner: type[tl.Layer] | None = None,
    through: Callable[[tl.Layer, tl.Call], None] | None = None,
) -> Formula:
    """Trace `forward`, by default the layer's own and otherwise that of its base class `owner`.

    The leaves and outputs are named as in `arrays_of`. `through` runs the layer in another way.
    """
    method = (owner or type(layer)).forward

    def run() -> dict[str, Expression]:
        (through or method)(_shielded(layer), call := _stand_in_call(layer, site))
        return _filled(_results_of(call))

    floats = [f"output {at}" for at, spec in enumerate(site.outputs) if spec.dtype.kind == "f"]
    return Formula(_traced(method, precision_of(site), run), tuple(floats), _wanted(site))


def trace_loss(loss: tl.Loss, site: tl.Site, owner: type[tl.Loss] | None = None) -> Formula:
    """Trace `measure`, which gives the outputs `losses` and, if it scales them, `weights`.

    Besides the call's, the leaves are `target`, `given weights` and `ignored`.
    """
    method, requests = (owner or type(loss)).measure, loss.scratch(site)
    items, precision = requests["losses"].shape, precision_of(site)
    given = leaf("given weights", items)

    def run() -> dict[str, Expression]:
        call, target, ignored = _stand_in_call(loss, site), None, False
        if request := requests.get("target"):
            target = StandIn(leaf("target", request.shape, kind_of(request.dtype or precision)))
        if site.parameters and "ignored" in requests and items == call.input.shape[: len(items)]:
            # Whatever an ignored item holds must not reach the gradient of a parameter.
            ignored = _given("ignored", items, bool)
            spread = ignored.reshape(items + (1,) * (call.input.ndim - len(items)))
            call.inputs = (np.where(spread, 0.0, call.input), *call.inputs[1:])
        call.scratch.update(target=target, weights=(weights := StandIn(given)))
        method(_shielded(loss), call, target, call.scratch["losses"], weights)  # type: ignore[arg-type]
        losses = StandIn(_filled({"losses": call.scratch["losses"]})["losses"])
        scaled = {} if weights.expression is given else {"weights": weights.expression}
        return {"losses": expression_of(np.where(ignored, 0.0, losses)), **scaled}

    return Formula(_traced(method, precision, run), ("losses",), _wanted(site))


def trace_step(
    cell: tl.Cell, x: tl.Spec, precision: Any, owner: type[tl.Cell] | None = None
) -> Formula:
    """Trace `step` for a sequence like `x`. The outputs are `next 0`, `next 1` and so on.

    The leaves are `gates`, `recurrent`, `previous`, `input` and `parameter ROLE`, as `Step` has
    them. If the step changes `gates` or `recurrent`, the output `changed` says so.
    """
    method, batch, features = (owner or type(cell)).step, x.shape[0], x.shape[-1]
    declared = cell.step_parameters(features)

    def blocks(name: str, count: int) -> Expression:
        return leaf(name, (count, batch, cell.units))

    sums = (
        blocks("gates", cell.gates),
        blocks("recurrent", cell.recurrent_gates * (not cell.additive)),
    )

    def run() -> dict[str, Expression]:
        step: Any = tl.Step()
        step.xp, step.input = xp, _given("input", (batch, features))
        step.gates, step.recurrent = map(StandIn, sums)
        step.previous = StandIn(blocks("previous", len(cell.states)), read_only="step.previous")
        step.next = xp.empty(step.previous.shape)
        step.saved = xp.empty((cell.saved_blocks, batch, cell.units))
        step.parameters = {k: _given(f"parameter {k}", p.shape) for k, p in declared.items()}
        method(_shielded(cell), step)
        outputs = _filled({f"next {at}": block for at, block in enumerate(step.next)})
        unchanged = (step.gates.expression, step.recurrent.expression) == sums
        return outputs if unchanged or owner is None else outputs | {"changed": sums[0]}

    outputs = _traced(method, precision, run)
    return Formula(outputs, tuple(f"next {at}" for at in range(len(cell.states))))


def with_recurrent_product(cell: tl.Cell, step: Formula, features: int) -> Formula:
    """Return a step that does the driver's h·W_hhᵀ + b_hh itself, so `gates` is x·W_ihᵀ + b_ih."""
    count, (batch, units) = cell.recurrent_gates, step.outputs["next 0"].shape
    given = {
        k: _given(f"parameter {k}", p.shape) for k, p in cell.step_parameters(features).items()
    }
    gates: Any = StandIn(leaf("gates", (cell.gates, batch, units)))
    recurrent = xp.zeros((count, batch, units))
    if count:
        hidden = _given("previous", (len(cell.states), batch, units))[0]
        product = hidden @ given["weight_hh"][: count * units].T
        recurrent = product.reshape(batch, count, units).swapaxes(0, 1)
    if "bias_hh" in given:
        bias = given["bias_hh"].reshape(-1, 1, units)
        recurrent = recurrent + bias[:count]
        if cell.additive:
            gates[count:] += bias[count:]
    if cell.additive:
        gates[:count] += recurrent
    whole = {"gates": gates.expression, "recurrent": recurrent.expression}
    replaced = {each: whole[name] for name, each in step.leaves.items() if name in whole}
    return attrs.evolve(step, outputs=substitute(step.outputs, replaced))


def trace_activation(
    activation: tl.Activation, precision: Any, owner: type[tl.Activation] | None = None
) -> Expression:
    """Trace `forward` on the leaf `x`, and check that it works element by element."""
    method, shape = (owner or type(activation)).forward, (2, 3)

    def run() -> dict[str, Expression]:
        result = expression_of(method(_shielded(activation), xp, StandIn(leaf("x", shape))))
        for node in in_order([result]):
            plain = node.operation in ("leaf", "broadcast") or node.number is not None
            if not plain and node.operation not in operations.ELEMENTWISE:
                refuse("it does not treat every element alike and on its own. Make it a Layer")
        return {"y": operations.broadcast(operations.cast(result, "f"), shape)}

    return _traced(method, precision, run)["y"]
