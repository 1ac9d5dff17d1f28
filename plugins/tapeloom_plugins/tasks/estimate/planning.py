"""Choosing how a model is to run on its data: traced or not, and whole or row by row."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import attrs

import tapeloom as tl
from tapeloom.extend import infer, sizes
from tapeloom.internal import Binder, Buffers, Mode, Objective, Weights, take_rows
from tapeloom_plugins.formulas.operations import resized
from tapeloom_plugins.formulas.recording import Outputs
from tapeloom_plugins.tasks.estimate.parts import Part, check_values, identifiers
from tapeloom_plugins.tasks.estimate.tracing import ROWS, Tracing, has_recurrence, shapes_of_all

Specs: TypeAlias = Mapping[str, tl.Spec]


class Plan(NamedTuple):
    """How a model runs.

    Attributes:
        by_row: Whether a unit is one row, and not a whole part.
        vectors: Each quantity's expression for one unit. There are none if it cannot be traced.
        axes: Each part's sizes of the free axes in those.
    """

    by_row: bool
    vectors: Outputs
    axes: Sequence[Mapping[sizes.Size, int]] = ()


def plan_for(
    model: tl.Model, tracing: Tracing, parts: Sequence[Part], weights: Weights, *, each: bool
) -> Plan:
    """Check the data, and return its plan. A model keeps its latest, which saves tracing again."""
    objective, memo = tracing.objective, model.backend.memo
    graph, weightings = objective.loss_graph, {k for *_, own in objective.scored for k in own}
    zeroing = {
        source.name
        for part in parts
        for source, array in zip(graph.inputs, part.arrays, strict=True)
        if source.name in weightings and array is not None and not array.all()
    }
    shapes = [[x if x is None else (x.shape, x.dtype) for x in part.arrays] for part in parts]
    key = model.graph, objective.losses, shapes, zeroing, each
    known, plan = memo.get(Plan, (None, None))
    if known != key:
        binder = Binder(graph, Buffers.of(weights), model.backend, Mode())
        rows = slice(1) if each or graph.one_at_a_time else slice(None)
        given = (binder.specs(take_rows(part.arrays, objective.axes, rows)) for part in parts)
        specs = [{name: spec for name, spec in part.items() if spec} for part in given]
        plan = _planned(tracing, specs, zeroing, each=each, compiles=model.backend.name == "numba")
        memo[Plan] = key, plan
    if (ids := plan.vectors and identifiers(objective, parts)) and memo.get(Part) != (key, ids):
        check_values(objective, parts, weights)
        memo[Part] = key, ids
    return cast(Plan, plan)


def _planned(
    tracing: Tracing, specs: Sequence[Specs], zeroing: set[str], *, each: bool, compiles: bool
) -> Plan:
    objective = tracing.objective
    by_row = each or objective.graph.one_at_a_time
    singly = [_with_rows(objective, part, 1) for part in specs]
    units = singly if by_row else specs
    kinds = {tuple((k, s.ndim, s.dtype) for k, s in part.items()) for part in specs}
    if len(kinds) > 1 or any(spec.value is not None for spec in specs[0].values()):
        return Plan(by_row, {})
    infer(objective.loss_graph, units[0], "float64")  # Shape rules explain more than a trace does.
    # A few numbers of state leave the vector lanes empty, unless rows fill them.
    may_split = compiles and not by_row and singly != specs
    if may_split and tracing.keeps_rows_apart(_with_rows(objective, shapes_of_all(singly), ROWS)):
        plan = _traced(tracing, singly, zeroing, by_row=True)
        if plan.vectors and has_recurrence(plan.vectors["total"]):
            return plan
    return _traced(tracing, units, zeroing, by_row=by_row)


def _traced(tracing: Tracing, units: Sequence[Specs], zeroing: set[str], *, by_row: bool) -> Plan:
    common = shapes_of_all(units)
    axes = [
        {
            axis: real - sizes.evaluate(size, {axis: 0})
            for name, spec in common.items()
            for size, real in zip(spec.shape, part[name].shape, strict=True)
            for axis in sizes.free_axes([size])
        }
        for part in units
    ]
    with contextlib.suppress(tl.UsageError):
        return Plan(by_row, tracing.trace(common, zeroing), axes)
    return Plan(by_row, {})


def _with_rows(objective: Objective, specs: Specs, rows: sizes.Length) -> Specs:
    found = dict(specs)
    for source, axis in zip(objective.graph.inputs, objective.axes, strict=True):
        if axis is not None and (spec := specs.get(source.name)):
            shape = resized(spec.shape, axis, cast(int, rows))
            found[source.name] = attrs.evolve(spec, shape=shape)
    return found
