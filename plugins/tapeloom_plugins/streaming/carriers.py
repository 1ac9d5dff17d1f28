"""The layers that are put into a graph to carry its state from one chunk to the next.

All state starts as zeros. Where the whole sequence starts from something else, a block of state
named `started`, of shape (batch, 1), is 0 until a row has had its first chunk. State is the model's
floats, so a value that is too wide for one, such as a Unix time, is held as the sum of two.
"""

from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Passes, sizes


def leftover(xp: Any, x: Any, dtype: DTypeLike) -> Any:
    """Return what rounding to a float type takes from x."""
    rounded = x.astype(dtype).astype(x.dtype)
    return xp.where(xp.equal(x, rounded), 0, x - rounded)


@attrs.frozen
class History(tl.Layer):
    """The input with the steps before it in front. At the start of a sequence, those are `fill`.

    Attributes:
        owner: The node whose padding this stands for. The state is named after it.
        length: How many steps go in front. A free size stands for all of them: the next state
            then has the chunk's too, as only a file's can.
        axis: Where time is.
        batch_axis: Where the rows are. The state has them first.
        overlap: How many of the input's last steps the next chunk's input has again.
        fill: A number, `"edge"` for the first step, or `"given"` for the steps of a second input.
        is_wide: Whether a second block holds the `leftover` of the first.

    A third input has the rows' lengths. Steps past those do not enter the state.
    """

    owner: str
    length: Any
    axis: int
    batch_axis: int
    overlap: int
    fill: float | Literal["edge", "given"]
    is_wide: bool

    backward_reads = ()
    padding_inputs = (2,)
    stochastic = True  # Even a constant input must not be folded: the state changes.

    def output(self, x: tl.Spec, *others: tl.Spec | None) -> tl.Spec:
        return x.with_shape(*self._resized(x, x.shape[self.axis] + self.length))

    def state(self, x: tl.Spec, *others: tl.Spec | None) -> dict[str, tl.Shape]:
        shape = self._resized(x, self.length)
        rows = shape.pop(self.batch_axis)
        started = {f"/{self.owner}.started": (rows, 1)} if self.fill != 0 else {}
        parts = (f"/{self.owner}{part}.history" for part in ("", ".low")[: 1 + self.is_wide])
        return dict.fromkeys(parts, (rows, *shape)) | started

    def _resized(self, x: tl.Spec, steps: int) -> list[int]:
        return [steps if axis == self.axis else size for axis, size in enumerate(x.shape)]

    def _steps(self, start: int | None, stop: int | None) -> tuple[slice, ...]:
        return *[slice(None)] * self.axis, slice(start, stop)

    def prepare(self, call: tl.Call) -> Passes:
        xp, x, joined, length = call.xp, call.input, call.output, self.length
        (history, *flag), (following, *next_flag) = call.state.values(), call.next_state.values()
        if grows := isinstance(length, sizes.Size):  # Its rows are first, as attention has them.
            following = call.next_state[f"/{self.owner}.history"] = xp.empty(joined.shape)
        blocks = history, following, *((flag.pop(0), next_flag.pop(0)) if self.is_wide else ())
        history, following, *low = (xp.moveaxis(a, 0, self.batch_axis) for a in blocks)
        in_front, behind = self._steps(None, length), self._steps(length, None)
        front, rest = joined[in_front], joined[behind]
        kept = (
            joined if grows else joined[self._steps(-length - self.overlap, -self.overlap or None)]
        )
        by_row = tuple(slice(None) if at == self.batch_axis else None for at in range(x.ndim))
        started = [block[:, 0][by_row] for block in flag]
        first = x[self._steps(0, 1)] if self.fill == "edge" else self.fill
        if self.fill == "given":
            first = call.inputs[1]
        elif low and self.fill != "edge":  # Beside a float, large integers would be rounded.
            first = xp.asarray(first).astype(x.dtype)
        lengths = call.inputs[2] if len(call.inputs) > 2 else None
        offsets = xp.arange(length - kept.shape[self.axis], length)
        offsets = offsets[(..., *[None] * (x.ndim - 1 - self.axis))]

        def forward() -> None:
            held = history.astype(x.dtype) + low[0].astype(x.dtype) if low else history
            earlier, latest = xp.where(started[0], held, first) if started else held, kept
            if xp is np:  # This is quicker, but would give a file many more operators.
                front[...], rest[...] = earlier, x
            else:
                joined[...] = xp.concatenate([earlier.astype(x.dtype), x], self.axis)
            if lengths is not None:  # A cell will refuse any that is out of range.
                ends = xp.clip(lengths, 0, x.shape[self.axis] - self.overlap).astype("int64")
                latest = xp.take_along_axis(
                    joined, xp.maximum(ends[by_row] + offsets, 0), self.axis
                )
                latest = xp.where(ends[by_row], latest, held) if started else latest
            following[...] = latest
            if low:
                low[1][...] = leftover(xp, latest, following.dtype)
            for before, after in zip(flag, next_flag, strict=True):
                _mark_started(xp, before, after, lengths)

        def backward() -> None:
            if self.fill == "given" and (given := call.input_gradients[1]) is not None:
                given[...] = xp.where(started[0], 0, call.output_gradient[in_front])
            if (gradient := call.input_gradient) is not None:
                gradient[...] = call.output_gradient[behind]
                if self.fill == "edge":
                    error = xp.where(started[0], 0, call.output_gradient[in_front])
                    gradient[self._steps(0, 1)] += error.sum(self.axis, keepdims=True)

        return forward, backward


@attrs.frozen
class _CellState(tl.Layer):
    """One of the pair of layers, before and after a cell, that share the cell's state."""

    owner: str
    blocks: tuple[str, ...]

    backward_reads = ()
    stochastic = True

    def state(self, *inputs: tl.Spec) -> dict[str, tl.Shape]:
        shape = inputs[-1].shape
        blocks = {f"/{self.owner}.{block}": shape for block in self.blocks}
        return blocks | {f"/{self.owner}.started": (shape[0], 1)}


@attrs.frozen
class Resume(_CellState):
    """A cell's carried state in the rows that have started, and its initial state in the others.

    Attributes:
        learned: Whether the initial state is the same whatever the inputs hold.
    """

    learned: bool

    def output(self, *initial: tl.Spec) -> tuple[tl.Spec, ...]:
        return initial

    def forward(self, call: tl.Call) -> None:
        *carried, started = call.state.values()
        for output, block, initial in zip(call.outputs, carried, call.inputs, strict=True):
            output[...] = call.xp.where(started, block, initial)

    def backward(self, call: tl.Call) -> None:
        *_, started = call.state.values()
        for gradient, error in zip(call.input_gradients, call.output_gradients, strict=True):
            if gradient is not None:
                gradient[...] = call.xp.where(started, 0, error)


@attrs.frozen
class Keep(_CellState):
    """Called on a cell's output, lengths and final state: it carries that state on.

    It gives the first `count` of the cell's results. A row of length 0 stays as it was.
    """

    count: int

    padding_inputs = (1,)

    def output(self, y: tl.Spec, lengths: tl.Spec | None, *finals: tl.Spec) -> tuple[tl.Spec, ...]:
        return (y, *finals)[: self.count]

    def forward(self, call: tl.Call) -> None:
        y, lengths, *finals = call.inputs
        for output, result in zip(call.outputs, (y, *finals), strict=False):
            output[...] = result
        for (role, block), final in zip(call.next_state.items(), (*finals, 1), strict=True):
            if lengths is None:
                block[...] = final
            else:
                block[...] = call.xp.where(lengths[:, None] > 0, final, call.state[role])

    def backward(self, call: tl.Call) -> None:
        of_y, _, *of_finals = call.input_gradients
        for position, gradient in enumerate((of_y, *of_finals)):
            if gradient is not None:
                gradient[...] = call.output_gradients[position] if position < self.count else 0


@attrs.frozen
class Begin(tl.Layer):
    """A cell's resets, with one more at the first step of each row that has not started."""

    owner: str

    padding_inputs = (1,)
    stochastic = True

    def output(self, resets: tl.Spec, lengths: tl.Spec | None = None) -> tl.Spec:
        return resets

    def state(self, resets: tl.Spec, lengths: tl.Spec | None = None) -> dict[str, tl.Shape]:
        return {f"/{self.owner}.started": (resets.shape[0], 1)}

    def forward(self, call: tl.Call) -> None:
        (started,), (following,) = call.state.values(), call.next_state.values()
        call.output[...] = call.input
        call.output[:, :1] = (started == 0) | (call.input[:, :1] != 0)
        _mark_started(call.xp, started, following, *call.inputs[1:])


def _mark_started(
    xp: Any, before: tl.Array, after: tl.Array, lengths: tl.Array | None = None
) -> None:
    after[...] = 1 if lengths is None else xp.where(lengths[:, None] > 0, 1, before)
