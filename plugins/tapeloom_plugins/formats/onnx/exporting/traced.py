"""Exporters of any layer or activation, which trace its forward code."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.confirming import confirm, expected_of, run_forward
from tapeloom_plugins.formats.onnx.exporting.free_axes import FreeAxes, varying
from tapeloom_plugins.formats.onnx.exporting.sizes import Trial
from tapeloom_plugins.formats.onnx.exporting.translating import structure, translate
from tapeloom_plugins.formats.onnx.exporting.writing import Draft, Export, tensor_type
from tapeloom_plugins.formulas import operations, tracing
from tapeloom_plugins.formulas.arranging import xp
from tapeloom_plugins.formulas.calls import precision_of
from tapeloom_plugins.formulas.expressions import Expression, dtype_of, in_order, kind_of
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.recording import TraceError, has_own_slope, is_kept_whole

# Windows and slices that reach past a short axis change the structure a few times. A loop over
# the axis changes it at every size.
_MOST_STRUCTURES = 4
_Way: TypeAlias = Callable[[tl.Layer, tl.Call], None]


@contextlib.contextmanager
def tracing_for(draft: Draft) -> Iterator[None]:
    """Make traces hold at other sizes, and leave an activation to its exporter if it has one."""

    def is_whole(activation: tl.Activation) -> bool:
        return has_own_slope(activation) or bool(draft.exporter("activations", activation))

    whole = is_kept_whole.set(is_whole)
    changing = operations.sizes_may_change.set(True)
    try:
        yield
    finally:
        operations.sizes_may_change.reset(changing)
        is_kept_whole.reset(whole)


def traced_activation(node: Export) -> str:
    """Export an activation."""
    y = operations.unbroadcast(tracing.trace_activation(node.layer, node.dtype))
    name = translate(node, [Formula({"y": y})], {"x": node.input}, FreeAxes(node, {}))["y"]
    return name if y.shape else node.add("Expand", name, node.add("Shape", node.input))


def traced_layer(node: Export, trials: Sequence[Trial]) -> list[str]:
    """Export a layer, so that it is right in each trial at which it can run."""
    node = _with_distinct_names(node)
    formulas = _formulas(node.layer, trials)
    fitted = _fullest(formulas)
    site = fitted[0].site
    floats = node.with_dtype(precision := precision_of(site))
    start = len(node.written)

    leaves = {f"parameter {role}": name for role, name in node.parameters.items()}
    leaves |= {f"state {role}": name for role, name in node.state.items()}
    shapes = {}
    for at, spec in enumerate(site.inputs):
        if spec is not None:
            leaves[f"input {at}"] = node.cast(at, dtype_of(kind_of(spec.dtype), precision))
            shapes[node.inputs[at]] = [trial.site.inputs[at].shape for trial in fitted]
    names = translate(floats, [formulas[t] for t in fitted], leaves, FreeAxes(floats, shapes))

    results = []
    for at, spec in enumerate(site.outputs):
        name, held = names[f"output {at}"], dtype_of(kind_of(spec.dtype), precision)
        results += [
            name if held == spec.dtype else node.add("Cast", name, to=tensor_type(spec.dtype))
        ]
    node.next_state.update({role: names[f"next state {role}"] for role in node.state})
    updates = (name for name in names if name.startswith("update of "))
    node.updates.update({name.removeprefix("update of "): names[name] for name in updates})
    if any(each.operation == "random" for each in _operations(formulas[fitted[0]])):
        return results  # Other draws would give other results.
    for trial in sorted((trial for trial in formulas if trial not in fitted), key=_elements):
        if trial.role != "vast":
            confirm(node, node.written[start:], results, trial.site)
    return results


def _fullest(formulas: dict[Trial, Formula]) -> list[Trial]:
    """Return the trials with the most operations. The others may lack an idle slice or mask."""
    ordinary = [trial for trial in formulas if trial.role in ("usual", "long")] or list(formulas)
    fullest = max(ordinary, key=lambda t: (len(_operations(formulas[t])), _elements(t)))
    vast, shared = [t for t in formulas if t.role == "vast"], structure(formulas[fullest])
    fitted = [trial for trial in ordinary + vast if structure(formulas[trial]) == shared]
    # A vast trial is short in its other axes, so it may match any of the ordinary ones.
    if not {structure(formulas[t]) for t in vast} <= {structure(formulas[t]) for t in ordinary}:
        raise varying("it computes something else for very large inputs")
    return fitted


def _operations(formula: Formula) -> list[Expression]:
    return in_order(formula.outputs.values())


def _with_distinct_names(node: Export) -> Export:
    """Copy a value that is read twice, so that `confirm` can feed each use on its own."""
    seen: set[str] = set()

    def distinct(name: str) -> str:
        name = node.add("Identity", name) if name and name in seen else name
        seen.add(name)
        return name

    parameters = {role: distinct(name) for role, name in node.parameters.items()}
    return attrs.evolve(node, inputs=tuple(map(distinct, node.inputs)), parameters=parameters)


def _elements(trial: Trial) -> int:
    return sum(spec.size for spec in trial.site.inputs if spec)


def _formulas(layer: tl.Layer, trials: Sequence[Trial]) -> dict[Trial, Formula]:
    """Trace each trial. A layer may well fail at some sizes, such as those past its table."""
    formulas: dict[Trial, Formula] = {}
    failures: dict[Trial, TraceError] = {}
    structures, ways = set(), set[_Way]()
    for trial in trials:
        if trial.role == "vast" and _has_growing_constants(formulas.values()):
            continue
        # Plain positions are tried at a vast size only if they were needed, and stayed small.
        allowed = [way for way in _WAYS if way in ways or trial.role != "vast" or not ways]
        try:
            formula, way = _trace(layer, trial.site, allowed)
        except TraceError as error:
            failures[trial] = error
            continue
        formulas[trial] = formula
        ways.add(way)
        if trial.role == "usual":
            structures.add(structure(formula))
        if len(structures) > _MOST_STRUCTURES:
            raise varying("its operations change with their sizes, as in a Python loop over one")
    for trial, failure in failures.items():
        # Where the layer runs, the file must run too.
        if not formulas or (trial.role != "vast" and expected_of(trial.site) is not None):
            raise failure
    return formulas


def _has_growing_constants(formulas: Iterable[Formula]) -> bool:
    """Whether plain NumPy arrays follow the free axes. At a vast size they might not fit."""
    constants = ((n for n in _operations(f) if n.operation == "constant") for f in formulas)
    return len({max((node.size for node in nodes), default=1) for nodes in constants}) > 2


def _run_with_positions(layer: tl.Layer, call: tl.Call) -> None:
    call.xp = _TracedPositions()
    run_forward(layer, call)


_WAYS = (_run_with_positions, run_forward)  # The code may need its positions as plain numbers.


def _trace(layer: tl.Layer, site: tl.Site, ways: Sequence[_Way]) -> tuple[Formula, _Way]:
    for way in ways[:-1]:
        with contextlib.suppress(TraceError):
            return tracing.trace_layer(layer, site, through=way), way
    return tracing.trace_layer(layer, site, through=ways[-1]), ways[-1]


class _TracedPositions:
    """An `xp` whose `arange` is recorded, so that all that is computed from it is recorded too."""

    def __getattr__(self, name: str) -> Any:
        return getattr(xp, name)

    def arange(self, *bounds: Any, **options: Any) -> Any:
        values = np.arange(*bounds, **options)
        if len(values) < 2:
            return values
        return (xp.ones(len(values), int).cumsum() - 1) * (values[1] - values[0]) + values[0]
