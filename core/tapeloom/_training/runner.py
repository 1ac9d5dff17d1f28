"""Running a batch through an objective. Nothing here changes the state of a run."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._base.forks import cached
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import Batch, is_ragged
from tapeloom._execution.binder import Binder, Mode
from tapeloom._execution.binding import Binding, Buffers
from tapeloom._graph.call import Array
from tapeloom._graph.graph import Graph
from tapeloom._model.model import Model
from tapeloom._plugins.services import service, subclass
from tapeloom._training.carrying import CarriedState
from tapeloom._training.objective import BatchResult, Objective, Shard, Totals
from tapeloom._training.shortcut import Shortcut

Seed: TypeAlias = tuple[int, ...]


class Parts(Protocol):
    """Running a batch in parts: rows of equal lengths, or single rows."""

    def split(self, objective: Objective, batch: Batch, strategy: Strategy) -> list[Shard]: ...

    def run(self, runner: "Runner", batch: Batch, seed: Seed) -> Totals: ...


class Runner:
    """The forward pass of an objective, and the backward pass if `mode` asks for gradients.

    Attributes:
        shortcut: That of the latest batch, if it has one.
    """

    def __init__(
        self, model: Model, objective: Objective, strategy: Strategy, mode: Mode, buffers: Buffers
    ) -> None:
        self.objective, self.buffers = objective, buffers
        self.model, self.strategy, self._mode = model, strategy, mode
        self._stateless, self.for_parts = self._binder(), self._binder()
        self._carrying: tuple[Graph, Binder] | None = None
        self._aligned = False
        self.shortcut: Shortcut | None = None
        self._shortcuts = weakref.WeakKeyDictionary[Binding, Shortcut | None]()

    @cached
    def carrier(self) -> CarriedState:
        """What moves state from batch to batch. Only batches with `reset` need it."""
        return subclass(CarriedState)(self.model, self.objective, self.buffers.parameters)

    def align(self) -> None:
        """Give every rank the weights of rank 0, which steps then keep identical."""
        backend, flat = self.model.backend, self.model.parameters.flat
        if self.strategy.size > 1:
            backend.upload(flat, self.strategy.lead(lambda: backend.download(flat)))
        self._aligned = True

    def run(self, batch: Batch, carried: Mapping[str, Array], seed: Seed) -> BatchResult:
        """Run a batch from the `carried` state. The layers' noise follows from `seed`."""
        if self.strategy.size == 1:
            return self._run(batch, carried, seed)
        with self.strategy.together():
            if not (self._aligned and self.strategy.rounds_alike):
                self.align()
            return self._run(batch, carried, seed)

    def _run(self, batch: Batch, carried: Mapping[str, Array], seed: Seed) -> BatchResult:
        self.shortcut = None  # It would keep an arena that has been outgrown.
        objective, binder, carrier = self.objective, self._stateless, None
        if self._in_parts(batch):
            totals = service(Parts).run(self, batch, seed)
            return BatchResult(objective.loss(totals), totals)
        if batch.reset is not None:
            batch = (carrier := self.carrier).prepare(batch, carried)
            if self._carrying is None or self._carrying[0] is not carrier.graph:
                self._carrying = carrier.graph, self._binder(stateful=True)
            binder = self._carrying[1]
        shard = objective.shard(batch, self.strategy)
        binding = binder.bind(shard.arrays)
        binder.reseed(*seed, self.strategy.rank)
        if carrier:
            carrier.load(binding, batch, carried, shard)
        try:
            totals = self.forward(binding, shard.arrays)
        except UsageError as error:
            raise shard.renumbered(error) from error.__cause__
        if self.strategy.size > 1:
            totals = self.over_ranks(totals)
        if self._mode.sources:
            self.backward(binding, totals[1::2])
            self.strategy.sum(self.buffers.gradients.flat)
            if binding not in self._shortcuts:
                is_plain = self.strategy.size == 1 and not binder.deciding
                parts = binding, shard, objective, self.buffers, carrier
                self._shortcuts[binding] = Shortcut.of(*parts) if is_plain else None
            self.shortcut = self._shortcuts[binding]
        after = carrier.after(binding, batch, shard, self.strategy) if carrier else None
        return BatchResult(objective.loss(totals), totals, after)

    def _in_parts(self, batch: Batch) -> bool:
        return self.objective.graph.one_at_a_time or is_ragged(batch)

    def first_non_finite(self, batch: Batch, carried: Mapping[str, Array], seed: Seed) -> str:
        """Repeat a failed batch on the layers' own code, to say where it first went wrong."""
        finite = self._inspect(batch, carried, seed)
        faults = np.array([not sound for sound in finite.values()], float)
        self.strategy.sum(faults)  # The fault may lie in another rank's rows.
        return list(finite)[faults.nonzero()[0][0]] if faults.any() else "in the sum over all nodes"

    def _inspect(self, batch: Batch, carried: Mapping[str, Array], seed: Seed) -> dict[str, bool]:
        """Return whether each output and gradient is finite, in the order they are computed."""
        batch = batch if batch.reset is None else self.carrier.prepare(batch, carried)
        binder = self._binder(stateful=batch.reset is not None, tuned=False)
        xp, finite = self.model.backend.xp, defaultdict[str, bool](lambda: True)
        if self._in_parts(batch):  # Ranks may have different numbers of parts, so none waits.
            binder.context.sum_across_ranks = Strategy().sum
            shards = service(Parts).split(self.objective, batch, self.strategy)
        else:
            shards = [self.objective.shard(batch, self.strategy)]
        for shard in shards:
            arrays = shard.arrays
            binding = binder.bind(arrays)
            binder.reseed(*seed, self.strategy.rank)
            if batch.reset is not None:
                self.carrier.load(binding, batch, carried, shard)
            binding.load(arrays, padded=True)
            for call, step in binding.forward_steps:
                step()
                finite[f"first in the output of {call.site.node}"] &= all(
                    xp.isfinite(array).all() for array in (*call.outputs, *call.updates.values())
                )
            for buffer in binding.seeds.values():
                buffer.fill(1)
            for source, step in binding.backward_steps:
                step()
                if source is not None:
                    found = [*source.input_gradients, *source.parameter_gradients.values()]
                    finite[f"first in the gradient of {source.site.node}"] &= all(
                        array is None or xp.isfinite((array * array).sum()) for array in found
                    )
        return finite

    def _binder(self, *, stateful: bool = False, tuned: bool = True) -> Binder:
        graph, scored = self.objective.graph, self.objective.scored
        mode = attrs.evolve(self._mode, tuned=tuned and self._mode.tuned, scored=scored)
        if stateful:
            graph, mode = self.carrier.graph, attrs.evolve(mode, stateful=self.carrier.stateful)
        binder = Binder(graph, self.buffers, self.model.backend, mode)
        if not binder.graph.one_at_a_time:  # Ranks may have different numbers of samples.
            binder.context.sum_across_ranks = self.strategy.sum
        return binder

    def forward(self, binding: Binding, arrays: Sequence[Array | None]) -> Totals:
        """Run the forward pass, and return this rank's totals."""
        objective, outputs = self.objective, binding.outputs
        binding.load(arrays, padded=True)
        binding.forward()
        totals: Totals = []
        for output in outputs[: len(objective.terms)]:
            totals += output.tolist()
        if objective.metrics:
            totals += objective.measure(self.model.backend.xp, outputs, arrays)
        return totals

    def backward(self, binding: Binding, weights: Sequence[float]) -> None:
        """Run the backward pass. Each loss that is a mean is divided by its entry in `weights`."""
        objective = self.objective
        for position, seed in binding.seeds.items():
            weight = weights[position] if objective.mean else 1.0
            seed.fill(objective.ordered_terms[position].scale / weight if weight else 0.0)
        binding.backward()

    def over_ranks(self, totals: Totals) -> Totals:
        """Return the sums over all ranks."""
        array = np.concatenate([np.ravel(each) for each in totals])
        self.strategy.sum(array)
        parts = np.split(array, np.cumsum([np.size(each) for each in totals[:-1]]))
        return [
            part.reshape(np.shape(each)) if np.ndim(each) else part.item()
            for part, each in zip(parts, totals, strict=True)
        ]
