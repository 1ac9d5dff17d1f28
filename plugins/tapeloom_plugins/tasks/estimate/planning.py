"""Choosing how a model is to run on its data: traced or not, and whole or row by row."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import attrs

import tapeloom as tl
from tapeloom.extend import infer, registry, sizes
from tapeloom.internal import Binder, Buffers, Mode, Objective, Shard, Weights, digest, take_rows
from tapeloom_plugins.backends.numba.nests.independence import keeps_rows_apart
from tapeloom_plugins.formulas.operations import resized
from tapeloom_plugins.formulas.recording import Outputs
from tapeloom_plugins.formulas.specialising import assumed_equal
from tapeloom_plugins.tasks.estimate.items import true_graph
from tapeloom_plugins.tasks.estimate.parts import Part
from tapeloom_plugins.tasks.estimate.tracing import Specs, has_recurrence, items_of, trace
from tapeloom_plugins.tasks.estimate.vectors import Shapes
from tapeloom_plugins.training.sources.parts import check_divisible

Axes: TypeAlias = Mapping[sizes.Size, int]
_ROWS = sizes.Size.axis("rows")


class Plan(NamedTuple):
    """How a model runs. A *unit* is what one point is run on.

    Attributes:
        by_row: Whether a unit is one row, and not a whole part.
        vectors: Each quantity's expression for one unit. There are none if it cannot be traced.
        axes: Each part's sizes of the free axes in those.
    """

    by_row: bool
    vectors: Outputs
    axes: Sequence[Axes] = ()


def plan_for(
    model: tl.Model,
    objective: Objective,
    shapes: Shapes,
    parts: Sequence[Part],
    weights: Weights,
    *,
    each: bool,
) -> Plan:
    """Check the data, and return its plan. A model keeps its latest, which saves tracing again."""
    graph, weightings = objective.loss_graph, {k for *_, own in objective.scored for k in own}
    arrays = [(k, x) for part in parts for k, x in part.arrays.items() if x is not None]
    zeroing = {name for name, array in arrays if name in weightings and not array.all()}
    has_labels = any(loss.logits == "softmax" for loss in objective.losses.values())
    ids = [array for _, array in arrays if has_labels or array.dtype.kind in "iu"]
    kinds = [(name, array.shape, array.dtype) for name, array in arrays]
    key = model.graph, objective.losses, kinds, zeroing, each, digest(ids)
    if model.backend.memo.get(Plan, [None])[0] != key:
        inputs, backend = [[*p.arrays.values()] for p in parts], registry.find("backends", "numpy")
        if len(parts) > 1 and not each:
            check_divisible(objective, Shard(inputs[0]))
        binder = Binder(graph, Buffers.of(weights), backend(), Mode(scored=objective.scored))
        by_row = each or graph.one_at_a_time
        given = (take_rows(x, objective.axes, slice(1)) if by_row else x for x in inputs)
        units = [{name: spec for name, spec in binder.specs(x).items() if spec} for x in given]
        infer(graph, units[0], "float64")  # Shape rules explain more than a trace does.
        may_split = model.backend.name == "numba" and not by_row
        plan = may_split and _split(objective, shapes, units, zeroing)
        plan = plan or _traced(objective, shapes, units, zeroing, by_row=by_row)
        # An expression leaves out the layers' own checks of lengths, ids and labels.
        for part in inputs if ids and plan.vectors and not graph.one_at_a_time else ():
            binding = binder.bind(part)
            binding.load(part, padded=True)
            binding.run()
        model.backend.memo[Plan] = key, plan
    return cast(Plan, model.backend.memo[Plan][1])


def _split(
    objective: Objective, shapes: Shapes, parts: Sequence[Specs], zeroing: set[str]
) -> Plan | None:
    """Return a plan by rows for a recurrence, whose few numbers of state leave lanes empty."""
    singly = [_with_rows(objective, part, 1) for part in parts]
    if singly != parts:
        with contextlib.suppress(tl.UsageError):
            specs = _with_rows(objective, _in_common(singly)[0], _ROWS)
            items = items_of(objective, true_graph(objective), shapes, specs)
            is_apart = keeps_rows_apart(items, _ROWS) and all(_ROWS in x.shape for x in items)
            if is_apart and any(map(has_recurrence, items)):
                plan = _traced(objective, shapes, singly, zeroing, by_row=True)
                return plan if plan.vectors else None
    return None


def _traced(
    objective: Objective, shapes: Shapes, units: Sequence[Specs], zeroing: set[str], *, by_row: bool
) -> Plan:
    with contextlib.suppress(tl.UsageError):
        common, axes = _in_common(units)
        vectors = trace(objective, shapes, common, zeroing)
        assumed = assumed_equal([vectors["losses"]])
        if not any(sizes.evaluate(a - b, own) for a, b in assumed for own in axes):
            return Plan(by_row, vectors, axes)
    return Plan(by_row, {})


def _in_common(parts: Sequence[Specs]) -> tuple[Specs, list[Axes]]:
    """Return specs that fit all the parts, and each one's sizes of the free axes in those."""
    kinds = {tuple((k, s.ndim, s.dtype) for k, s in part.items()) for part in parts}
    if len(kinds) > 1 or any(spec.value is not None for spec in parts[0].values()):
        raise tl.UsageError("No one formula serves all the parts.")
    free: dict[tuple[int, ...], tuple[sizes.Size, tuple[int, ...]]] = {}

    def size(*seen: int) -> sizes.Length:
        if not any(steps := tuple(each - seen[0] for each in seen)):
            return seen[0]
        # Axes that vary in step follow the same free one.
        axis, own = free.setdefault(steps, (sizes.Size.axis(f"length {len(free)}"), seen))
        return cast(sizes.Size, axis + (seen[0] - own[0]))

    common = {
        name: spec.with_shape(*map(size, *(part[name].shape for part in parts)))
        for name, spec in parts[0].items()
    }
    return common, [{axis: own[at] for axis, own in free.values()} for at in range(len(parts))]


def _with_rows(objective: Objective, specs: Specs, rows: sizes.Length) -> Specs:
    found = dict(specs)
    for source, axis in zip(objective.graph.inputs, objective.axes, strict=True):
        if axis is not None and (spec := specs.get(source.name)):
            shape = resized(spec.shape, axis, cast(int, rows))
            found[source.name] = attrs.evolve(spec, shape=shape)
    return found
