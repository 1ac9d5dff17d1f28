"""One trace for all sizes: code is traced with free axes, and then given each binding's sizes.

Only the axes whose sizes the code needs as numbers, such as one that it loops over, are fixed while
it is traced. So a new batch size or length costs no second trace unless the code depends on it,
and what the code reads from outside itself is read once for a model.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import attrs

import tapeloom as tl
from tapeloom.extend import place, sizes
from tapeloom_plugins.formulas.calls import applied, precision_of
from tapeloom_plugins.formulas.contracts import Recurring, is_primitive
from tapeloom_plugins.formulas.derivatives import keeps_finite
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.recording import Outputs, TraceError, explaining
from tapeloom_plugins.formulas.scans import in_chunks, results_in
from tapeloom_plugins.formulas.specialising import reads_unset_memory, specialise
from tapeloom_plugins.formulas.tracer import refuse
from tapeloom_plugins.formulas.tracing import Trace, trace_layer, trace_loss, trace_step

BATCH, TIME = sizes.Size.axis("batch"), sizes.Size.axis("time")
_MOST_TRACES = 64
_MOST_KEPT = 2**24  # Elements of state that a gradient keeps, before it recomputes instead.
_MOST_LAYERS = 1024


class _General(NamedTuple):
    """A site with free axes, and the sizes that they have in the site that it was made from."""

    site: tl.Site
    axes: dict[sizes.Size, int]


@attrs.define
class _Traces:
    """A layer's traces in one model. While the layer is kept here, its id is its own.

    Attributes:
        fixed: The axes that must have their real sizes while it is traced, as they are printed.
    """

    layer: tl.Layer
    fixed: set[str] = attrs.Factory(set)
    found: dict[Hashable, Trace | TraceError] = attrs.Factory(dict)


def formula_of(site: tl.Site) -> Formula:
    """Return the formula of a layer, a loss or a cell's step. Raise `TraceError` if it has none."""
    if is_primitive(layer := site.node.layer):  # Tracing it again costs less than specialising.
        with explaining(type(layer).forward, precision_of(site)):
            return _with_gradients({"output 0": applied(site)}, site)
    traces, outputs = _traces_of(site), None
    while outputs is None and (general := _generalised(site, traces.fixed)).axes:
        try:
            outputs = specialise(_remembered(traces, general.site), general.axes)
        except TraceError as error:
            traces.fixed |= (error.axes - traces.fixed) or set(map(repr, general.axes))
        except (ValueError, IndexError):  # At these sizes the code fails, and will say where.
            break
    if outputs is None:
        outputs = specialise(_remembered(traces, site), {})
    if unset := reads_unset_memory(outputs):
        with explaining(getattr(type(layer), _method(layer)), precision_of(site)):
            refuse(f"it leaves some of its {unset[0]} unassigned. Assign with `array[...] = value`")
    if isinstance(layer, tl.Cell):
        return Formula(outputs, tuple(outputs), finite=keeps_finite(outputs.values()))
    formula = _with_gradients(outputs, site)
    return attrs.evolve(formula, outputs=in_chunks(outputs)) if needs_chunks(formula) else formula


def remembered(site: tl.Site, trace: Callable[[tl.Site], Outputs]) -> Outputs:
    """Return `trace(site)`, which a model does once for each set of specs and each mode."""
    return _remembered(_traces_of(site), site, trace)


def step_at_any_batch(site: tl.Site) -> tuple[Outputs, sizes.Size] | None:
    """Return a cell's traced step and its free batch, or None if it needs that as a number."""
    general = _generalised(site, set())
    try:
        return _remembered(_traces_of(site), general.site), next(iter(general.axes))
    except TraceError:
        return None


def _traces_of(site: tl.Site) -> _Traces:
    known: dict[int, _Traces] = site.model_memo.setdefault(_Traces, {})
    if len(known) >= _MOST_LAYERS:  # Some layers are made anew for each binding.
        del known[next(iter(known))]
    return known.setdefault(id(site.node.layer), _Traces(site.node.layer))


def _with_gradients(outputs: Outputs, site: tl.Site) -> Formula:
    floats = [f"output {at}" for at, spec in enumerate(site.outputs) if spec.dtype.kind == "f"]
    seeded = ("losses",) if isinstance(site.node.layer, tl.Loss) else tuple(floats)
    return Formula(outputs, seeded, _wanted(site))


def needs_chunks(formula: Formula, axes: Mapping[sizes.Size, int] = {}) -> bool:
    """Whether the states of a formula's scans, at all steps, are too many to keep."""
    loops = (
        [node.setting for node in results_in(formula.outputs.values())] if formula.wanted else []
    )
    kept = sum(loop.length * state.size for loop in loops for state in loop.states)
    return bool(sizes.evaluate(kept, axes) > _MOST_KEPT)


def _method(layer: tl.Layer) -> str:
    return (
        "step"
        if isinstance(layer, tl.Cell)
        else "measure"
        if isinstance(layer, tl.Loss)
        else "forward"
    )


def _wanted(site: tl.Site) -> tuple[str, ...]:
    node = site.node
    inputs = [at for at, name in enumerate(node.inputs) if name in site.wanted]
    return (
        *(f"input {at}" for at in inputs if at not in node.layer.constant_inputs),
        *(f"parameter {role}" for role, use in node.parameters.items() if use.name in site.wanted),
    )


def _generalised(site: tl.Site, fixed: set[str]) -> _General:
    """Free every axis but the `fixed` ones. Those of one place and size are taken to be one."""
    layer, shared = site.node.layer, dict[tuple[int, int], sizes.Size]()
    if isinstance(layer, Recurring):
        return _over_time(site, fixed)

    def free(label: str, spec: tl.Spec, count: int | None = None) -> tl.Spec:
        shape: list[sizes.Length] = list(spec.shape)
        for axis, size in enumerate(spec.shape[:count]):
            own = shared.setdefault((axis, size), sizes.Size.axis(None, f"{label}.shape[{axis}]"))
            shape[axis] = own if size and repr(own) not in fixed else size
        return spec.with_shape(*shape)

    if isinstance(layer, tl.Cell):  # A step sees no time, and its weights fix its other sizes.
        general = attrs.evolve(site, inputs=(free("x", site.inputs[0], 1),))
    else:
        inputs = tuple(
            spec if spec is None or at in layer.value_inputs else free(f"inputs[{at}]", spec)
            for at, spec in enumerate(site.inputs)
        )
        outputs = tuple(free(f"outputs[{at}]", spec) for at, spec in enumerate(site.outputs))
        state = {role: free(f"state[{role!r}]", spec) for role, spec in site.state.items()}
        general = attrs.evolve(site, inputs=inputs, outputs=outputs, state=state)
    axes = {own: size for (_, size), own in shared.items() if size and repr(own) not in fixed}
    return _General(general, axes)


def _over_time(site: tl.Site, fixed: set[str]) -> _General:
    """Free a recurrence's batch and time, unless they are `fixed`."""
    layer = site.node.layer
    assert isinstance(layer, Recurring)
    counts = list(map(layer.free_axes, range(len(site.inputs))))
    real = dict(zip((BATCH, TIME)[: counts[0]], site.inputs[0].shape, strict=False))
    if not (
        axes := {axis: size for axis, size in real.items() if size and repr(axis) not in fixed}
    ):
        return _General(site, {})
    leading = [axis if axis in axes else size for axis, size in real.items()]
    inputs = [
        x.with_shape(*leading[:count], *x.shape[count:])
        if x and x.shape[:count] == site.inputs[0].shape[:count]
        else x
        for x, count in zip(site.inputs, counts, strict=False)
    ]
    outputs = place(site.node, inputs, precision_of(site)).outputs
    state = {role: x.with_shape(leading[0], *x.shape[1:]) for role, x in site.state.items()}
    return _General(attrs.evolve(site, inputs=tuple(inputs), outputs=outputs, state=state), axes)


def _remembered(
    traces: _Traces, site: tl.Site, trace: Callable[[tl.Site], Outputs] | None = None
) -> Outputs:
    layer = site.node.layer
    key: Hashable
    if isinstance(layer, tl.Cell) and not trace:
        key = site.inputs[0].shape[::2], precision_of(site)
    else:
        values = [site.inputs[at] for at in layer.value_inputs if at < len(site.inputs)]
        contents = tuple(spec and tuple(spec.value.flat) for spec in values)
        specs = site.inputs, site.outputs, tuple(site.state.items()), tuple(site.parameters.items())
        key = specs, contents, site.updating, trace
    mode = site.training, bool(site.wanted)
    if (found := traces.found.get(key) or traces.found.get((key, mode))) is None:
        try:
            found = Trace(trace(site), in_any_mode=False) if trace else _trace(site)
        except TraceError as error:
            found = error
        if len(traces.found) >= _MOST_TRACES:
            traces.found.pop(next(iter(traces.found)), None)
        traces.found[key if isinstance(found, Trace) and found.in_any_mode else (key, mode)] = found
    if isinstance(found, TraceError):
        raise found
    return found.outputs


def _trace(site: tl.Site) -> Trace:
    if isinstance(layer := site.node.layer, tl.Cell):
        return trace_step(layer, site.inputs[0], precision_of(site))
    if isinstance(layer, tl.Loss):
        return trace_loss(site)
    trace = trace_layer(site)
    # Scratch memory is asked for by a site's mode, and the code can see which buffers it has.
    return trace._replace(in_any_mode=trace.in_any_mode and type(layer).scratch is tl.Layer.scratch)
