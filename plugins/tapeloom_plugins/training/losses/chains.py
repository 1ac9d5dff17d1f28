"""The base of a loss that sums over all paths through a sequence, as a scan.

Such a loss runs as three nodes. The first checks the targets, on real arrays so that an error can
name a row. The second is the scan, which is traced, differentiated and compiled as any other is.
The third adds up the rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formulas.contracts import Recurring
from tapeloom_plugins.formulas.replacing import named_after
from tapeloom_plugins.training.losses.regression import Value
from tapeloom_plugins.training.losses.sequences import first_row


@attrs.frozen
class ChainLoss(tl.Loss):
    """A loss on whole sequences. A subclass reads its targets, and gives the scan over a row."""

    _impossible: ClassVar[str]
    """The error for a `{row}` whose target has a probability of 0."""
    _free_axes: ClassVar[tuple[int, ...]]
    """For each argument of `_row_losses`, what `Recurring.free_axes` says of it."""

    def _tables(self, prediction: tl.Spec, target: tl.Spec) -> dict[str, tl.Spec]:
        """Return what the scan needs besides the prediction: first `real`, (batch, time) flags."""
        raise NotImplementedError

    def _read(self, call: tl.Call, weights: tl.Array, *tables: tl.Array) -> None:
        """Check the targets, and fill in each row's weight and the tables."""
        raise NotImplementedError

    def _row_losses(self, xp: Any, prediction: tl.Array, *tables: tl.Array) -> tl.Array:
        """Return each row's loss, from traced arrays. Any parameters come after the tables."""
        raise NotImplementedError

    def inlined_nodes(
        self, node: Node, inputs: Sequence[Any], dtype: DTypeLike
    ) -> list[Node] | None:
        if type(self).measure is not tl.Loss.measure or not any(inputs[1:2]):
            return None  # A subclass has a loss of its own, or an export gives no target.
        self.output(*inputs)
        weights, rows = f"{node.name} > weights", f"{node.name} > rows"
        tables = [f"{node.name} > {name}" for name in self._tables(*inputs[:2])]
        own = [use.name for use in node.parameters.values()]
        reading, scanning = named_after(_Reading, self), named_after(_Scanning, self)
        total = named_after(_Total, self)
        return [
            Node(f"{node.name} > targets", reading(self), node.inputs, (weights, *tables)),
            Node(rows, scanning(self), (node.inputs[0], *tables, *own), (rows,)),
            Node(
                f"{node.name} > sum", total(self._impossible), (rows, None, weights), node.outputs
            ),
        ]


def fold(
    step: Callable[..., Sequence[tl.Array]],
    starts: Sequence[tl.Array],
    real: tl.Array,
    *sequences: tl.Array,
) -> list[Any]:
    """Return the last states of `step(*states, *entries)`, which skips steps that are not real."""
    from tapeloom_plugins.formulas.library import xp
    from tapeloom_plugins.formulas.recurrences import Boundaries, recur
    from tapeloom_plugins.formulas.scans import Several
    from tapeloom_plugins.formulas.tracer import Tracer, expression_of

    def skipping(states: Several, entries: Several) -> tuple[Several, Several]:
        old, (is_real, *now) = list(map(Tracer, states)), map(Tracer, entries)
        pairs = zip(step(*old, *now), old, strict=True)
        kept = (xp.where(is_real[(..., *[None] * (b.ndim - 1))], a, b) for a, b in pairs)
        return list(map(expression_of, kept)), []

    first, given = (list(map(expression_of, each)) for each in (starts, (real, *sequences)))
    return list(map(Tracer, recur(skipping, first, given, Boundaries(), reverse=False).finals))


@attrs.frozen
class _Reading(tl.Layer):
    loss: ChainLoss

    differentiable = False
    shape_inputs = (0,)
    constant_inputs = (0, 1, 2, 3)

    def output(self, prediction: tl.Spec, target: tl.Spec, *_: tl.Spec) -> tuple[tl.Spec, ...]:
        weights = prediction.with_shape(prediction.shape[0])
        return weights, *self.loss._tables(prediction, target).values()

    def forward(self, call: tl.Call) -> None:
        self.loss._read(call, *call.outputs)


@attrs.frozen
class _Scanning(Recurring):
    loss: ChainLoss

    def free_axes(self, position: int) -> int:
        return self.loss._free_axes[position]

    def output(self, prediction: tl.Spec, *tables: tl.Spec) -> tl.Spec:
        return prediction.with_shape(prediction.shape[0])

    def forward(self, call: tl.Call) -> None:
        call.output[...] = self.loss._row_losses(call.xp, *call.inputs)


@attrs.frozen
class _Total(Value):
    impossible: str

    def weigh(self, call: tl.Call, weights: tl.Array) -> None:
        weights[...] = call.inputs[2]
        if (row := first_row((call.input == float("inf")) & (weights > 0))) is not None:
            raise tl.UsageError(self.impossible.format(row=row))
