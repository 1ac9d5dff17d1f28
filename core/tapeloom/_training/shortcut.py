"""Running a batch that is like the last one with next to no Python around it."""

import collections
import contextvars
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._contracts.backend import Backend
from tapeloom._contracts.steps import Apply, CompiledSteps, StepParts
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import Batch
from tapeloom._execution.binding import Binding, Buffers
from tapeloom._graph.call import Array, Shape
from tapeloom._training.carrying import CarriedState
from tapeloom._training.objective import BatchResult, Objective, Shard

_WARM_UP = 8  # Requests before compiling, which a shape or a setting that is rare would not repay.
_NAME = operator.attrgetter("name")
_ALONE = Strategy()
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


@attrs.define(eq=False)
class Shortcut:
    """What it takes to repeat a binding with one loss on plain arrays, with no weights or mask.

    Attributes:
        binding: A weak reference, as the shortcut is kept for as long as the binding is.
        shard: That of any such batch, without its arrays.
        carrier: What moves state in and out, if these batches carry any.
        takes_rows: Whether every array has its rows first.
        is_refused: Whether the backend cannot compile its steps.
        seconds: How long a step took when it was last timed.
    """

    binding: Binding
    shard: Shard
    objective: Objective
    buffers: Buffers
    carrier: CarriedState | None
    feeds: list[Feed]
    takes_rows: bool
    is_refused: bool = False
    seconds: float = 1.0
    _requests: dict[bool, _Request] = attrs.Factory(dict)

    @classmethod
    def of(
        cls,
        binding: Binding,
        shard: Shard,
        objective: Objective,
        buffers: Buffers,
        carrier: CarriedState | None,
    ) -> "Shortcut | None":
        """Return the shortcut for batches like `shard`, unless those need checks in Python."""
        (*arrays, weights, mask), inputs = shard.arrays, dict(binding.inputs)
        if len(objective.terms) > 1 or not binding.seeds or weights is not None or mask is not None:
            return None
        if buffers.statistics or (carrier and not carrier.is_plain):
            return None
        feeds = [Feed(None, None, None)] * len(arrays)
        for at, array in enumerate(arrays):
            if array is not None:
                is_exact = at not in inputs or np.can_cast(array.dtype, inputs[at].dtype)
                if not is_exact and inputs[at].dtype.kind != "f":  # An integer may not fit.
                    return None
                feeds[at] = Feed(array.shape, array.dtype, inputs.get(at), is_exact)
        shard, takes_rows = Shard([], slice(None), shard.batch_size), set(objective.axes) == {0}
        return cls(weakref.proxy(binding), shard, objective, buffers, carrier, feeds, takes_rows)

    def compiled(
        self, backend: Backend, updates: Sequence[Apply], is_clipped: bool
    ) -> CompiledSteps | None:
        """Return the steps with these updates, once they have been asked for often enough."""
        request = self._requests[key] if (key := bool(updates)) in self._requests else None
        if request is None or request.updates != updates or request.is_clipped != is_clipped:
            request = self._requests[key] = _Request(updates, is_clipped)
        request.count += 1
        if request.count == _WARM_UP:
            binding, gradients, graph = self.binding, self.buffers.gradients, self.objective.graph
            reads = collections.Counter(name for node in graph.nodes for name in node.reads())
            unseen = [array for name, array in gradients.items() if reads[name] == 1]
            parts = StepParts(
                inputs=[feed.buffer for feed in self.feeds if feed.buffer is not None],
                forward=[step for _, step in binding.forward_steps],
                outputs=binding.outputs,
                seed=binding.seeds[0],
                is_mean=self.objective.mean,
                backward=[step for _, step in binding.backward_steps],
                gradients=gradients.flat,
                updates=updates,
                unseen=unseen if updates and not is_clipped else (),
            )
            request.steps = backend.prepare_steps(parts)
            self.is_refused |= bool(updates) and request.steps is None
        return request.steps

    def run(
        self, steps: CompiledSteps, batch: Batch, carried: Mapping[str, Array], *, measure: bool
    ) -> BatchResult | None:
        """Run both passes on `steps`, or return None if the batch has to go the ordinary way."""
        carrier, objective = self.carrier, self.objective
        if (carrier is None) != (batch.reset is None) or not (arrays := self._load(batch)):
            return None
        if carrier:
            carrier.load(self.binding, batch, carried, self.shard)
        if (found := steps.passes(objective.ordered_terms[0].scale)) is None:
            return None
        *totals, square_norm = found
        if measure and objective.metrics:
            try:
                totals += _silent.copy().run(objective.measure, np, self.binding.outputs, arrays)
            except UsageError:  # The ordinary way numbers the rows that it names.
                return None
        after = carrier.after(self.binding, batch, self.shard, _ALONE) if carrier else None
        return BatchResult(objective.loss(totals), totals, after, square_norm)

    def _load(self, batch: Batch) -> list[Array | None] | None:
        """Copy a batch in and return its arrays, or None if it is of another kind."""
        given, rows = batch.inputs, batch.rows
        if batch.weights is not None or batch.mask is not None or batch.advance is not None:
            return None
        if rows is not None and not (self.takes_rows and type(rows) in (np.ndarray, slice)):
            return None
        sources, arrays = self.objective.model_graph.inputs, [given, batch.targets]
        if type(given) is dict and len(given) == len(sources):
            arrays[:1] = map(given.get, map(_NAME, sources))
        elif sources[1:] or not sources:
            return None
        whole = arrays[0]
        for at, (shape, dtype, buffer, is_exact) in enumerate(self.feeds):
            if type(array := arrays[at]) is not np.ndarray:
                if array is None and shape is None:
                    continue
                return None
            if rows is not None:
                if array.shape[:1] != getattr(whole, "shape", ())[:1] or not array.ndim:
                    return None
                array = arrays[at] = array[rows]
            if array.shape != shape or array.dtype != dtype:
                return None
            if buffer is None:
                continue
            if is_exact:
                buffer[...] = array
            else:  # A float that is too large becomes infinite, and the step says where.
                _silent.copy().run(buffer.__setitem__, ..., array)
        return arrays
