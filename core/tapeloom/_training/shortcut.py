"""Running a batch that is like the last one with next to no Python around it."""

import collections
import contextvars
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tapeloom._contracts.backend import Backend
from tapeloom._contracts.steps import Apply, CompiledSteps, StepParts
from tapeloom._execution.batches import Batch
from tapeloom._execution.binding import Binding
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array, Shape
from tapeloom._training.objective import Objective, Shard

_WARM_UP = 8  # Requests before compiling, which a shape or a setting that is rare would not repay.
_silent = contextvars.Context()
_silent.run(np.seterr, all="ignore")


class Feed(NamedTuple):
    """An input or the target: what is expected, and its buffer if anything reads it."""

    shape: Shape | None
    dtype: np.dtype[np.generic] | None
    buffer: Array | None
    is_exact: bool = True


@attrs.define
class _Request:
    updates: Sequence[Apply]
    is_clipped: bool
    count: int = 0
    steps: CompiledSteps | None = None


class Shortcut:
    """What it takes to repeat a binding on plain arrays, with no weights or mask.

    Attributes:
        shard: That of any such batch, without its arrays.
        takes_rows: Whether every array has its rows first.
        is_refused: Whether the backend cannot compile its steps.
        seconds: How long a step took when it was last timed.
    """

    def __init__(
        self, binding: Binding, shard: Shard, objective: Objective, gradients: NamedArrays
    ) -> None:
        buffers, arrays = dict(binding.inputs), shard.arrays[:-2]
        self._names = [source.name for source in objective.model_graph.inputs]
        self.feeds = [
            Feed(None, None, None)
            if array is None
            else Feed(array.shape, array.dtype, buffers.get(at), _fits(array, buffers.get(at)))
            for at, array in enumerate(arrays)
        ]
        self.shard, self.seconds = Shard([], slice(None), shard.batch_size), 1.0
        self.takes_rows, self.outputs = set(objective.axes) == {0}, binding.outputs
        reads = collections.Counter(name for node in objective.graph.nodes for name in node.reads())
        self._parts = StepParts(
            inputs=[feed.buffer for feed in self.feeds if feed.buffer is not None],
            forward=[step for _, step in binding.forward_steps],
            outputs=binding.outputs,
            seed=binding.seeds[0],
            is_mean=objective.mean,
            backward=[step for _, step in binding.backward_steps],
            gradients=gradients.flat,
            updates=(),
            unseen=[array for name, array in gradients.items() if reads[name] == 1],
        )
        self.is_refused = False
        self._requests = [_Request([], False), _Request([], False)]

    @staticmethod
    def suits(binding: Binding, arrays: Sequence[Array | None]) -> bool:
        """Whether a batch has one loss, no weights or mask, and no integers that may not fit."""
        is_plain = list(binding.seeds) == [0] and arrays[-1] is None and arrays[-2] is None
        return is_plain and all(
            buffer.dtype.kind == "f" or _fits(arrays[at], buffer) for at, buffer in binding.inputs
        )

    def compiled(
        self, backend: Backend, updates: Sequence[Apply], is_clipped: bool
    ) -> CompiledSteps | None:
        """Return the steps with these updates, once they have been asked for often enough."""
        request = self._requests[bool(updates)]
        if request.updates != updates or request.is_clipped != is_clipped:
            request = self._requests[bool(updates)] = _Request(updates, is_clipped)
        request.count += 1
        if request.count == _WARM_UP:
            unseen = self._parts.unseen if updates and not is_clipped else ()
            parts = attrs.evolve(self._parts, updates=updates, unseen=unseen)
            request.steps = backend.prepare_steps(parts)
            self.is_refused |= bool(updates) and request.steps is None
        return request.steps

    def load(self, batch: Batch) -> bool:
        """Copy a batch in, or return False if it is of another kind."""
        given, rows = batch.inputs, batch.rows
        if batch.weights is not None or batch.mask is not None:
            return False
        if rows is not None and not (self.takes_rows and type(rows) in (np.ndarray, slice)):
            return False
        if type(given) is dict and len(given) == len(self._names):
            arrays = [*map(given.get, self._names), batch.targets]
        elif len(self._names) == 1:
            arrays = [given, batch.targets]
        else:
            return False
        for at, (shape, dtype, buffer, is_exact) in enumerate(self.feeds):
            if type(array := arrays[at]) is not np.ndarray:
                if array is None and shape is None:
                    continue
                return False
            if rows is not None:
                if array.shape[:1] != getattr(arrays[0], "shape", ())[:1] or not array.ndim:
                    return False
                array = array[rows]
            if array.shape != shape or array.dtype != dtype:
                return False
            if buffer is None:
                continue
            if is_exact:
                buffer[...] = array
            else:  # A float that is too large becomes infinite, and the step says where.
                _silent.copy().run(buffer.__setitem__, ..., array)
        return True


def _fits(array: Array | None, buffer: Array | None) -> bool:
    return array is None or buffer is None or np.can_cast(array.dtype, buffer.dtype)
