"""Recurrences over a batch of sequences, with lengths and resets, as scans."""

from collections.abc import Mapping
from typing import NamedTuple

import tapeloom as tl
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.calls import precision_of, traced_call
from tapeloom_plugins.formulas.expressions import BOOL, Expression, constant
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.operations import elementwise
from tapeloom_plugins.formulas.recording import Outputs, explaining, expressions_of
from tapeloom_plugins.formulas.scans import Scanned, Several
from tapeloom_plugins.formulas.specialising import specialise
from tapeloom_plugins.formulas.tracer import Tracer, Value, expression_of
from tapeloom_plugins.formulas.tracing import trace_step, with_recurrent_product


class Boundaries(NamedTuple):
    """Where each row's sequences begin and end.

    Attributes:
        lengths: (batch,). Later steps leave the state as it is, and their outputs are 0.
        resets: (batch, time) flags on the first step of each new sequence.
        restarts: The states from which such a sequence starts.
    """

    lengths: Expression | None = None
    resets: Expression | None = None
    restarts: Several = ()


def recur(
    step: scans.Step, starts: Several, sequences: Several, ends: Boundaries, *, reverse: bool
) -> Scanned:
    """Scan sequences of shape (batch, time, ...), and stack the outputs likewise."""
    time, flags = sequences[0].shape[1], dict[str, Expression]()
    if ends.lengths:
        places = operations.reshape(operations.arange(time), (time, 1))
        flags["live"] = elementwise("less", places, ends.lengths)
    if ends.resets:
        marks = _swapped(operations.cast(ends.resets, BOOL))
        marks = elementwise("logical_and", marks, flags["live"]) if flags else marks
        if reverse:  # Going back, a sequence starts just before the next one's flag.
            later = [operations.cut(marks, 0, slice(1, None))]
            later.append(operations.zeros((1, marks.shape[1]), BOOL))
            marks = operations.reshape(operations.concatenate(later, 0), marks.shape)
        flags["reset"] = marks

    def bounded(states: Several, entries: Several) -> tuple[Several, Several]:
        now, entries = dict(zip(flags, entries, strict=False)), entries[len(flags) :]
        if reset := now.get("reset"):
            states = [_either(reset, *pair) for pair in zip(ends.restarts, states, strict=True)]
        if not (live := now.get("live")):
            return step(states, entries)
        # Padding may hold any integer, and one that is out of range cannot serve as an index.
        following, outputs = step(
            states, [_either(live, x) if x.kind == "i" else x for x in entries]
        )
        kept = [_either(live, *pair) for pair in zip(following, states, strict=True)]
        return kept, [_either(live, output) for output in outputs]

    given = [*flags.values(), *map(_swapped, sequences)]
    finals, outputs = scans.scan(bounded, starts, given, time, reverse=reverse)
    return Scanned(finals, list(map(_swapped, outputs)))


def _swapped(x: Expression) -> Expression:
    return operations.transpose(x, [1, 0, *range(2, x.ndim)])


def _either(flags: Expression, x: Expression, other: Expression | None = None) -> Expression:
    """Return `x` in the flagged rows, and in the others `other` or 0."""
    rows = operations.reshape(flags, (*flags.shape, *[1] * (x.ndim - 1)))
    return elementwise("where", rows, x, other or constant(0, x.dtype))


def trace_cell(site: tl.Site, call: tl.Call | None = None, *, hoist: bool = False) -> Outputs:
    """Return what a cell computes over whole sequences, as `trace_layer` does for a layer.

    With `hoist`, the input's product is taken for all steps at once, before the loop.
    """
    cell, x = site.node.layer, site.inputs[0]
    assert isinstance(cell, tl.Cell)
    step = Formula(trace_step(cell, x, precision_of(site), branching=True).outputs)
    step = with_recurrent_product(cell, step, x.shape[2])
    with explaining(type(cell).step, precision_of(site)):
        call = call or traced_call(site)
        ways = [_direction(cell, step, call, at, hoist) for at in range(len(cell.directions))]
        sequence, *finals = (xp.concatenate(parts, -1) for parts in zip(*ways, strict=True))
    outputs = [sequence if cell.return_sequences else finals[0], *finals][: len(site.outputs)]
    named = {f"next state {role}": block for role, block in zip(site.state, finals, strict=False)}
    return expressions_of({**{f"output {at}": y for at, y in enumerate(outputs)}, **named})


def _direction(
    cell: tl.Cell, step: Formula, call: tl.Call, index: int, hoist: bool
) -> list[Tracer]:
    """Return one direction's sequence of outputs, and each block of its final state."""
    given, (suffix, reverse) = cell.by_role(call.inputs), list(cell.directions.items())[index]
    (batch, time, features), units = given.x.shape, cell.units
    weights = {role: call.parameters[role + suffix] for role in cell.step_parameters(features)}
    initial = [block[:, index * units : (index + 1) * units] for block in given.initial_state]
    initial = initial or [xp.zeros((batch, units))] * len(cell.states)
    sequences = [given.x]
    if call.training and cell.noise:
        noise = call.random.standard_normal((batch, time, cell.gates * units))
        sequences.append(cell.noise * noise)
    if hoist := hoist and "gates" in step.leaves:
        sequences[1:] = [_gates(cell, weights, *sequences)]

    def one_step(states: Several, entries: Several) -> tuple[Several, Several]:
        x, *others = map(Tracer, entries)
        arrays: dict[str, Value] = {f"parameter {role}": weight for role, weight in weights.items()}
        arrays |= {"input": x, "previous": xp.stack(list(map(Tracer, states)))}
        arrays["gates"] = (others[0] if hoist else _gates(cell, weights, x, *others)).swapaxes(0, 1)
        leaves = {each: expression_of(arrays[name]) for name, each in step.leaves.items()}
        following = list(specialise(step.outputs, {}, leaves).values())
        return following, following[:1]

    lengths, resets = (x if x is None else expression_of(x) for x in (given.lengths, given.resets))
    starts, restarts = (list(map(expression_of, x)) for x in (call.state.values(), initial))
    ends, read = Boundaries(lengths, resets, restarts), list(map(expression_of, sequences))
    finals, outputs = recur(one_step, starts or restarts, read, ends, reverse=reverse)
    return list(map(Tracer, [*outputs, *finals]))


def _gates(cell: tl.Cell, weights: Mapping[str, tl.Array], x: Tracer, *noise: Tracer) -> Tracer:
    """Return x·W_ihᵀ + b_ih, as (..., gates, units)."""
    sums = xp.zeros((*x.shape[:-1], cell.gates * cell.units))
    weights = {role: w for role, w in weights.items() if role in cell.gate_shapes(x.shape[-1])}
    if "weight_ih" in weights:
        sums = x @ weights["weight_ih"].T
    sums = sum(noise, sums + weights.get("bias_ih", 0))
    return sums.reshape(*x.shape[:-1], cell.gates, cell.units)
