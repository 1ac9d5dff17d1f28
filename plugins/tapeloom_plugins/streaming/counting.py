"""The layers that count a stream's steps and keep its running totals, and those that use the count.

Their gradients and their ONNX forms are traced.
"""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.streaming.carriers import leftover

CLOCK = "/clock"
"""The name of the value that tells how many steps each row has had."""
_BASE = 2**24  # State is floats, so a whole number is held as two digits, which each are exact.


def count_in(state: Mapping[str, tl.Array], block: str) -> tl.Array:
    """Return each row's count from a `Clock`'s block of state, on the host."""
    digits = np.array(state[block].tolist() if block in state else [[0, 0]], np.int64)
    return np.asarray(_whole(digits)[:, 0])


def _whole(digits: tl.Array) -> Any:
    return digits[:, :1].astype("int64") * _BASE + digits[:, 1:].astype("int64")


@attrs.frozen
class Clock(tl.Layer):
    """Called on (input, lengths): how many steps each row has had before this chunk, as (rows,)."""

    block: str
    axis: int
    batch_axis: int

    shape_inputs = (0,)
    padding_inputs = (1,)
    stochastic = True  # It must not be folded: the state changes.

    def output(self, x: tl.Spec, lengths: tl.Spec | None = None) -> tl.Spec:
        return tl.Spec((x.shape[self.batch_axis],), "int64")

    def state(self, x: tl.Spec, lengths: tl.Spec | None = None) -> dict[str, tl.Shape]:
        return {f"/{self.block}": (x.shape[self.batch_axis], 2)}

    def forward(self, call: tl.Call) -> None:
        x, *lengths = call.inputs
        count = _whole(call.state[f"/{self.block}"])
        steps = lengths[0][:, None].astype("int64") if lengths else x.shape[self.axis]
        call.output[...] = count[:, 0]
        digits = (count + steps) // _BASE, (count + steps) % _BASE
        call.next_state[f"/{self.block}"][...] = call.xp.concatenate(digits, 1)


@attrs.frozen
class Positions(tl.Layer):
    """Called on (clock, x): where in the whole sequence x's places lie, as (rows, places).

    x has `places` for each `steps` of the input. Its first `lag` come out negative.
    """

    axis: int
    places: int
    steps: int
    lag: int

    shape_inputs = (1,)

    def output(self, clock: tl.Spec, x: tl.Spec) -> tl.Spec:
        return clock.with_shape(*clock.shape, x.shape[self.axis])

    def forward(self, call: tl.Call) -> None:
        first = call.input * self.places // self.steps - self.lag
        call.output[...] = first[:, None] + call.xp.arange(call.output.shape[1])


@attrs.frozen
class Blanked(tl.Layer):
    """Called on (x, positions): x, with `fill` at the places before the sequence's start."""

    axis: int
    batch_axis: int
    fill: float

    def output(self, x: tl.Spec, positions: tl.Spec) -> tl.Spec:
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...] | None:
        return None if position else ()

    def forward(self, call: tl.Call) -> None:
        xp, (x, positions) = call.xp, call.inputs
        blank = (positions < 0)[(..., *[None] * (x.ndim - 2))]
        blank = xp.moveaxis(blank, (0, 1), (self.batch_axis, self.axis))
        fill = np.iinfo(x.dtype).min if x.dtype.kind in "iu" and self.fill == -np.inf else self.fill
        call.output[...] = xp.where(blank, xp.asarray(fill).astype(x.dtype), x)


@attrs.frozen
class ByRow(tl.Layer):
    """Called on (x, clock): x with the rows that lie end to end on its `axis` moved to the batch.

    x first gains leading axes, up to `rank`. Both settings count in those.
    """

    axis: int
    batch_axis: int
    rank: int

    shape_inputs = (1,)

    def output(self, x: tl.Spec, clock: tl.Spec) -> tl.Spec:
        shape = [*[1] * (self.rank - x.ndim), *x.shape]
        if self.axis == self.batch_axis or sizes.differ([shape[self.batch_axis]], [1]):
            raise tl.UsageError("has positions with no axis left for the batch. Give them one.")
        shape[self.batch_axis] = clock.shape[0]
        shape[self.axis] //= clock.shape[0]
        return x.with_shape(*shape)

    def forward(self, call: tl.Call) -> None:
        xp, axes = call.xp, (self.batch_axis, self.axis)
        x = xp.moveaxis(call.input[(None,) * (self.rank - call.input.ndim)], axes, (0, 1))
        rows = x.reshape(*(call.output.shape[axis] for axis in axes), *x.shape[2:])
        call.output[...] = xp.moveaxis(rows, (0, 1), axes)


@attrs.frozen
class Running(tl.Layer):
    """Called on (a chunk's running results, lengths): those of the whole sequence.

    `function` names the NumPy function that joins two results, such as `"add"`. With `"first"`,
    the earlier one stays. If x `is_wide`, the total has its `leftover` beside it.
    """

    owner: str
    function: str
    axis: int
    batch_axis: int
    is_wide: bool

    padding_inputs = (1,)
    stochastic = True

    def output(self, x: tl.Spec, lengths: tl.Spec | None = None) -> tl.Spec:
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return () if position else (self.axis,)

    def state(self, x: tl.Spec, lengths: tl.Spec | None = None) -> dict[str, tl.Shape]:
        rows = x.shape[self.batch_axis]
        rest = (n for axis, n in enumerate(x.shape) if axis not in (self.axis, self.batch_axis))
        started = {} if self.function == "add" else {f"/{self.owner}.started": (rows, 1)}
        return {f"/{self.owner}.total": (rows, 1 + self.is_wide, *rest), **started}

    def forward(self, call: tl.Call) -> None:
        xp, axes, (x, *lengths) = call.xp, (self.batch_axis, self.axis), call.inputs
        (total, *flag), (following, *next_flag) = call.state.values(), call.next_state.values()
        x, by_row = xp.moveaxis(x, axes, (0, 1)), (slice(None), *[None] * (x.ndim - 1))
        total = total.astype(x.dtype)
        total = total[:, :1] + total[:, 1:] if self.is_wide else total
        results = total if self.function == "first" else getattr(xp, self.function)(total, x)
        for started, next_started in zip(flag, next_flag, strict=True):
            results = xp.where(started[:, 0][by_row] != 0, results, x)
            next_started[...] = xp.where(lengths[0][:, None] > 0, 1, started) if lengths else 1
        last = results[:, -1:]
        if lengths:
            ends = xp.clip(lengths[0].astype("int64"), 0, x.shape[1])[by_row]
            last = xp.take_along_axis(xp.concatenate([total, results], 1), ends, 1)
        call.output[...] = xp.moveaxis(results, (0, 1), axes)
        if self.is_wide:
            last = xp.concatenate([last, leftover(xp, last, following.dtype)], 1)
        following[...] = last


@attrs.frozen
class Visible(tl.Layer):
    """Called on (positions, keys, lengths, mask): which keys each of a chunk's queries may see.

    The keys are the earlier ones and then the chunk's. The result is (rows, queries, keys).
    """

    window: int | None

    shape_inputs = (1,)

    def output(self, positions: tl.Spec, keys: tl.Spec, *others: tl.Spec | None) -> tl.Spec:
        return tl.Spec((*positions.shape, keys.shape[1]), bool)

    def forward(self, call: tl.Call) -> None:
        xp, (positions, keys, lengths, mask) = call.xp, call.inputs
        queries = xp.arange(positions.shape[1])
        places = xp.arange(keys.shape[1]) - keys.shape[1] + positions.shape[1]
        ages = queries[:, None] - places
        visible = (ages >= 0) & (ages <= positions[..., None])
        if self.window is not None:
            visible = visible & (ages < self.window)
        if lengths is not None:
            visible = visible & (places < lengths[:, None, None])
        call.output[...] = visible if mask is None else visible & mask[:, None]
