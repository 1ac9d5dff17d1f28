"""The layer that `tl.scan` adds: a body that is repeated over a batch of sequences."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import conditions, sizes
from tapeloom_plugins.formulas.contracts import Recurring
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.recurrences import Boundaries, recur
from tapeloom_plugins.formulas.tracer import Tracer, expression_of
from tapeloom_plugins.layers.control.body import Body, as_body, float_type
from tapeloom_plugins.layers.control.stepping import TracedStep

_Item = TypeVar("_Item")
_DIGITS = 2 ** np.array([0, 21, 42])  # Carried state is floats, which hold 21 bits exactly.


class ScanInputs(NamedTuple, Generic[_Item]):
    """Whatever there is one of for each input of a `Scan`, by role."""

    sequences: list[_Item]
    lengths: _Item | None
    resets: _Item | None
    starts: list[_Item]
    values: list[_Item]


@attrs.frozen
class Scan(Recurring):
    """A recurrence of your own, as `tl.scan` wires it. It gives the outputs, then the final states.

    It is called on (sequence, lengths, resets, *other sequences, *starts, *values).

    Attributes:
        body: One step, from (*states, *entries, *values, *weights) to (*states, *outputs).
        states: The states' names.
        sequences: How many inputs are sequences, of shape (batch, time, ...).
        batched: For each start and each value, whether its first axis is the batch.
        weights: The role and shape of each parameter that the body reads.
        reverse: Run from the end to the start.
    """

    body: Body = attrs.field(converter=as_body, repr=False)
    states: tuple[str, ...]
    sequences: tl.Positive[int]
    batched: tuple[bool, ...] = attrs.field(repr=False)
    weights: tuple[tuple[str, tuple[int, ...]], ...] = attrs.field(default=(), repr=False)
    reverse: bool = False

    padding_inputs = (1,)

    def by_role(self, inputs: Sequence[_Item]) -> ScanInputs[_Item]:
        """Name a node's inputs."""
        first, lengths, resets, *others = inputs
        sequences, others = [first, *others[: self.sequences - 1]], others[self.sequences - 1 :]
        count = len(self.states)
        return ScanInputs(sequences, lengths, resets, others[:count], others[count:])

    def free_axes(self, position: int) -> int:
        rest = position - self.sequences - 2
        return 1 if position == 1 else 2 if rest < 0 else self.batched[rest]

    @property
    def stacked(self) -> int:
        return len(self.body.outputs) - len(self.states)

    @property
    def is_causal(self) -> bool:
        return not self.reverse

    def output(self, *inputs: tl.Spec) -> tuple[tl.Spec, ...]:
        given, rows = self.by_role(inputs), inputs[0].shape[:2]
        shapes = [x.shape for x in given.sequences]
        if len(rows) < 2 or 0 in rows[1:] or any(sizes.differ(s[:2], rows) for s in shapes):
            raise tl.UsageError(
                f"expects sequences of shape (batch, time, ...), all with the same batch and at "
                f"least one step, but got {shapes}."
            )
        for role, x, shape in (
            ("lengths", given.lengths, rows[:1]),
            ("resets", given.resets, rows),
        ):
            if x and (x.dtype.kind == "f" or sizes.differ(x.shape, shape)):
                raise tl.UsageError(
                    f"expects {role} of shape {shape} that are no floats, but got {x.dtype} of "
                    f"shape {x.shape}. Give their Input a dtype."
                )
        own = float_type(filter(None, inputs))
        dtype = tl.Spec.FLOAT if self.weights else own
        moving, weights = self._moving(inputs), [shape for _, shape in self.weights]
        read = [*moving, *given.values, *(tl.Spec(shape, own) for shape in weights)]
        results = self.body.output_specs(read, own)[len(self.states) :]
        outputs = [spec.with_shape(*rows, *spec.shape[1:]) for spec in results]
        found = (*outputs, *moving[: len(self.states)])
        return tuple(tl.Spec(s.shape, dtype if s.dtype == own else s.dtype) for s in found)

    def _moving(self, inputs: Sequence[tl.Spec]) -> list[tl.Spec]:
        """Return the specs of the states, and of one entry of each sequence."""
        given, batch = self.by_role(inputs), inputs[0].shape[0]
        starts = zip(given.starts, self.batched, strict=False)
        states = [x.with_shape(batch, *x.shape[has_rows:]) for x, has_rows in starts]
        return [*states, *(x.with_shape(batch, *x.shape[2:]) for x in given.sequences)]

    def parameters(self, *inputs: tl.Spec) -> dict[str, tl.Parameter]:
        return {role: tl.Parameter(shape) for role, shape in self.weights}

    def state(self, *inputs: tl.Spec) -> dict[str, tl.Shape]:
        """Carried state begins as zeros, so a flag tells the rows that have left their starts."""
        if self.reverse:
            raise tl.UsageError(
                "runs backward in time, so it cannot carry state. Give it whole sequences."
            )
        pairs = zip(self.states, self._moving(inputs), strict=False)
        shapes = {k: x.shape + _DIGITS.shape * (x.dtype.kind in "iu") for k, x in pairs}
        return {"has begun": inputs[0].shape[:1], **shapes}

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return tuple(range(min(self.free_axes(position), 1), inputs[position].ndim))

    def forward(self, call: tl.Call) -> None:
        given, moving = self.by_role(call.inputs), self._moving(call.site.inputs)
        starts = [xp.broadcast_to(x, s.shape) for x, s in zip(given.starts, moving, strict=False)]
        begun = call.state.get("has begun")
        first = [
            x if begun is None else _resumed(x, call.state[name], begun)
            for name, x in zip(self.states, starts, strict=True)
        ]
        weights = [call.parameters[role] for role, _ in self.weights]
        step = TracedStep(self.body, moving, _expressions([*given.values, *weights]), call)
        lengths, resets = (x if x is None else expression_of(x) for x in given[1:3])
        ends = Boundaries(lengths, resets, _expressions(starts))
        with conditions.comparing_formulas():
            sequences = [*_expressions(given.sequences), *step.drawn(call.input.shape[1], 1)]
            found = recur(step, _expressions(first), sequences, ends, reverse=self.reverse)
        for output, result in zip(call.outputs, (*found.outputs, *found.finals), strict=True):
            output[...] = Tracer(result)
        if call.next_state:
            has_steps = True if given.lengths is None else given.lengths > 0
            call.next_state["has begun"][...] = begun = (call.state["has begun"] != 0) | has_steps
            for name, final in zip(self.states, map(Tracer, found.finals), strict=True):
                kept = _digits(final) if final.dtype.kind in "iu" else final
                call.next_state[name][...] = _where_begun(begun, kept, 0)


def _expressions(arrays: Sequence[tl.Array]) -> list[Expression]:
    return list(map(expression_of, arrays))


def _digits(whole: Tracer) -> Tracer:
    higher = whole.astype(np.int64)[..., None] // _DIGITS
    return xp.where(_DIGITS.max() == _DIGITS, higher, higher % _DIGITS[1])  # type: ignore[no-any-return]


def _resumed(start: tl.Array, carried: tl.Array, begun: tl.Array) -> tl.Array:
    if start.dtype.kind in "iu":
        carried = (carried.astype(np.int64) * _DIGITS).sum(-1)
    return _where_begun(begun, carried.astype(start.dtype), start)


def _where_begun(begun: tl.Array, x: tl.Array | Tracer, other: tl.Array | int) -> tl.Array:
    flags = (begun != 0).reshape(begun.shape[0], *[1] * (x.ndim - 1))
    return xp.where(flags, x, other)  # type: ignore[no-any-return]
