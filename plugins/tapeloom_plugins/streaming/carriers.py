"""The layers that are put into a graph to carry its state from one chunk to the next.

All state starts as zeros. Where the whole sequence starts from something else, a block of state
named `started`, of shape (batch, 1), is 0 until a row has had its first chunk.
"""

from typing import Any, Literal

import attrs

import tapeloom as tl
from tapeloom.extend import Passes


@attrs.frozen
class History(tl.Layer):
    """The input with the steps before it in front. At the start of a sequence, those are `fill`.

    Attributes:
        owner: The node whose padding this stands for. The state is named after it.
        length: How many steps go in front. A free size stands for all of them.
        axis: Where time is.
        batch_axis: Where the rows are. The state has them first.
        overlap: How many of the input's last steps the next chunk's input has again.
        fill: A number, `"edge"` for the first step, or `"given"` for the steps of a second input.

    A third input has the rows' lengths. Steps past those do not enter the state.
    """

    owner: str
    length: Any
    axis: int
    batch_axis: int
    overlap: int
    fill: float | Literal["edge", "given"]

    backward_reads = ()
    padding_inputs = (2,)
    stochastic = True  # Even a constant input must not be folded: the state changes.

    def output(self, x: tl.Spec, *others: tl.Spec | None) -> tl.Spec:
        return x.with_shape(*self._resized(x, x.shape[self.axis] + self.length))

    def state(self, x: tl.Spec, *others: tl.Spec | None) -> dict[str, tl.Shape]:
        sizes = self._resized(x, self.length)
        rows = sizes.pop(self.batch_axis)
        started = {f"/{self.owner}.started": (rows, 1)} if self.fill != 0 else {}
        return {f"/{self.owner}.history": (rows, *sizes), **started}

    def _resized(self, x: tl.Spec, steps: int) -> list[int]:
        return [steps if axis == self.axis else size for axis, size in enumerate(x.shape)]

    def by_time(self, xp: Any, state: tl.Array) -> tl.Array:
        """See a block of state with the input's axes, but time first."""
        return xp.moveaxis(state, 0, self.batch_axis).swapaxes(0, self.axis)  # type: ignore[no-any-return]

    def prepare(self, call: tl.Call) -> Passes:
        xp, length = call.xp, self.length
        x, joined = (array.swapaxes(0, self.axis) for array in (call.input, call.output))
        front, rest, kept = joined[:length], joined[length:], joined[len(x) - self.overlap :]
        kept = kept[:length]
        (history, *flag), (following, *next_flag) = call.state.values(), call.next_state.values()
        history, following = self.by_time(xp, history), self.by_time(xp, following)
        started = [self.by_time(xp, f.reshape(-1, *[1] * (x.ndim - 1))) for f in flag]
        first = x[:1] if self.fill == "edge" else self.fill
        if self.fill == "given":
            first = call.inputs[1].swapaxes(0, self.axis)
        lengths = call.inputs[2] if len(call.inputs) > 2 else None
        steps = xp.arange(length).reshape(-1, *[1] * (x.ndim - 1))

        def forward() -> None:
            front[...] = xp.where(started[0], history, first) if started else history
            rest[...] = x
            if lengths is None:
                following[...] = kept
            else:  # A cell will refuse any that is out of range.
                ends = xp.clip(lengths, 0, len(x) - self.overlap).astype("int64")
                ends = self.by_time(xp, ends.reshape(-1, *[1] * (x.ndim - 1)))
                latest = xp.take_along_axis(joined, ends + steps, axis=0)
                following[...] = xp.where(ends, latest, history)
            for before, after in zip(flag, next_flag, strict=True):
                _mark_started(xp, before, after, lengths)

        def backward() -> None:
            error = call.output_gradient.swapaxes(0, self.axis)
            if self.fill == "given" and (given := call.input_gradients[1]) is not None:
                given.swapaxes(0, self.axis)[...] = xp.where(started[0], 0, error[:length])
            if call.input_gradient is None:
                return
            gradient = call.input_gradient.swapaxes(0, self.axis)
            gradient[...] = error[length:]
            if self.fill == "edge":
                gradient[0] += xp.where(started[0], 0, error[:length]).sum(axis=0)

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
    """Called on a cell's output and final state: it carries that state, and passes on `count`."""

    count: int

    def output(self, *results: tl.Spec) -> tuple[tl.Spec, ...]:
        return results[: self.count]

    def forward(self, call: tl.Call) -> None:
        for output, result in zip(call.outputs, call.inputs, strict=False):
            output[...] = result
        for block, final in zip(call.next_state.values(), (*call.inputs[1:], 1), strict=True):
            block[...] = final

    def backward(self, call: tl.Call) -> None:
        for position, gradient in enumerate(call.input_gradients):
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
        call.xp.copyto(call.output[:, :1], True, where=started == 0)
        _mark_started(call.xp, started, following, *call.inputs[1:])


def _mark_started(
    xp: Any, before: tl.Array, after: tl.Array, lengths: tl.Array | None = None
) -> None:
    after[...] = 1 if lengths is None else xp.where(lengths[:, None] > 0, 1, before)
