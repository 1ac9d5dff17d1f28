"""Running a batch through an objective. Nothing here changes the state of a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._base.forks import cached
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import Batch, is_ragged
from tapeloom._execution.binder import Binder, Mode
from tapeloom._execution.binding import Binding, Buffers
from tapeloom._graph.call import Array
from tapeloom._model.model import Model
from tapeloom._model.streaming import StreamingPlan, places_per_row, plan_streaming
from tapeloom._training.objective import Objective, Shard
from tapeloom._training.parts import InTurn, Part, renumbered
from tapeloom._training.totals import Total, Totals

Seed: TypeAlias = tuple[int, ...]


@attrs.define
class Outcome:
    """What a batch gave. Its gradients and new statistics are in the runner's buffers.

    Attributes:
        totals: The losses and metrics, over all ranks.
        carried: The recurrent state for the next batch, or None if this batch carries none.
    """

    totals: Totals
    carried: dict[str, Array] | None = None


class Runner:
    """The forward pass of an objective, and the backward pass if `mode` asks for gradients."""

    def __init__(
        self, model: Model, objective: Objective, strategy: Strategy, mode: Mode, buffers: Buffers
    ) -> None:
        self.objective, self.buffers = objective, buffers
        self._model, self._strategy, self._mode = model, strategy, mode
        self._stateless, self._for_parts = self._binder(), self._binder()
        self._aligned = False

    @cached
    def _streaming(self) -> StreamingPlan:
        """The model up to what the losses read, in chunks. Only batches with state need it."""
        objective = self.objective
        scored = attrs.evolve(self._model.graph, outputs=objective.predictions)
        summing = [name for name, loss in objective.losses.items() if not loss.needs_target]
        return plan_streaming(scored, self._model.dtype, summing)

    @cached
    def _stateful(self) -> Binder:
        return self._binder(stateful=True)

    @cached
    def _advancer(self) -> Binder:
        """The binder for the first steps of a window, even if the inputs fix its length."""
        plan = self._streaming
        inputs = tuple(
            attrs.evolve(s, shape=tuple(None if at == time else n for at, n in enumerate(s.shape)))
            for s, time in zip(plan.graph.inputs, plan.input_axes, strict=True)
        )
        graph, buffers = attrs.evolve(plan.graph, inputs=inputs), self.buffers.parameters
        return Binder(graph, Buffers.of(buffers), self._model.backend, Mode(stateful=plan.stateful))

    def align(self) -> None:
        """Give every rank the weights of rank 0, which steps then keep identical."""
        backend, flat = self._model.backend, self._model.parameters.flat
        if self._strategy.size > 1:
            backend.upload(flat, self._strategy.lead(lambda: backend.download(flat)))
        self._aligned = True

    def run(self, batch: Batch, carried: Mapping[str, Array], seed: Seed) -> Outcome:
        """Run a batch from the `carried` state. The layers' noise follows from `seed`."""
        if self._strategy.size == 1:
            return self._run(batch, carried, seed)
        with self._strategy.together():
            if not (self._aligned and self._strategy.rounds_alike):
                self.align()
            return self._run(batch, carried, seed)

    def _run(self, batch: Batch, carried: Mapping[str, Array], seed: Seed) -> Outcome:
        if self._in_parts(batch):
            return Outcome(self._run_parts(batch, seed))
        shard = self.objective.shard(batch, self._strategy)
        binder = self._stateless if batch.reset is None else self._stateful
        binding = binder.bind(shard.arrays)
        binder.reseed(*seed, self._strategy.rank)
        if batch.reset is not None:
            self._load_state(binding, batch, carried, shard)
        try:
            totals = self._forward(binding, shard.arrays)
        except UsageError as error:
            raise renumbered(error, shard.numbers) from error.__cause__
        if self._strategy.size > 1:
            totals = self._over_ranks(totals.numbers())
        if self._mode.sources:
            self._backward(binding, totals)
            self._strategy.sum(self.buffers.gradients.flat)
        if batch.reset is None:
            return Outcome(totals)
        if batch.advance is not None:
            binding = self._advance(binding, shard.arrays, batch.advance)
        return Outcome(totals, self._gather_state(binding, shard))

    def _in_parts(self, batch: Batch) -> bool:
        return self.objective.graph.one_at_a_time or is_ragged(batch)

    def first_non_finite(self, batch: Batch, carried: Mapping[str, Array], seed: Seed) -> str:
        """Repeat a failed batch on the layers' own code, to say where it first went wrong."""
        finite = self._inspect(batch, carried, seed)
        faults = np.array([not sound for sound in finite.values()], float)
        self._strategy.sum(faults)  # The fault may lie in another rank's rows.
        return list(finite)[faults.nonzero()[0][0]] if faults.any() else "in the sum over all nodes"

    def _inspect(self, batch: Batch, carried: Mapping[str, Array], seed: Seed) -> dict[str, bool]:
        """Return whether each output and gradient is finite, in the order they are computed."""
        binder = self._binder(stateful=batch.reset is not None, tuned=False)
        xp, finite = self._model.backend.xp, defaultdict[str, bool](lambda: True)
        if self._in_parts(batch):  # Ranks may have different numbers of parts, so none waits.
            binder.context.sum_across_ranks = Strategy().sum
            shards = [Shard(part.arrays) for part in self.objective.parts(batch, self._strategy)]
        else:
            shards = [self.objective.shard(batch, self._strategy)]
        for shard in shards:
            arrays = shard.arrays
            binding = binder.bind(arrays)
            binder.reseed(*seed, self._strategy.rank)
            if batch.reset is not None:
                self._load_state(binding, batch, carried, shard)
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
            plan, losses = self._streaming, graph.nodes[len(self._model.graph.nodes) :]
            graph = attrs.evolve(graph, nodes=(*plan.graph.nodes, *losses))
            mode = attrs.evolve(mode, stateful=plan.stateful | {node.name for node in losses})
        binder = Binder(graph, self.buffers, self._model.backend, mode)
        if not binder.graph.one_at_a_time:  # Ranks may have different numbers of samples.
            binder.context.sum_across_ranks = self._strategy.sum
        return binder

    def _forward(self, binding: Binding, arrays: Sequence[Any]) -> Totals:
        objective, outputs = self.objective, binding.outputs
        binding.load(arrays, padded=True)
        binding.forward()
        totals = Totals([], [])
        for position in range(len(objective.terms)):
            summed, weight = outputs[position].tolist()
            totals.losses.append(Total(summed, weight))
        if objective.metrics:
            totals.metrics = objective.measure(self._model.backend.xp, outputs, arrays)
        return totals

    def _backward(self, binding: Binding, totals: Totals) -> None:
        objective = self.objective
        for position, seed in binding.seeds.items():
            weight = totals.losses[position].weight if objective.mean else 1.0
            seed.fill(objective.ordered_terms[position].scale / weight if weight else 0.0)
        binding.backward()

    def _over_ranks(self, numbers: Sequence[float]) -> Totals:
        array = np.array(numbers)
        self._strategy.sum(array)
        return Totals.from_numbers(array.tolist(), len(self.objective.losses))

    def _run_parts(self, batch: Batch, seed: Seed) -> Totals:
        """Run a batch a part at a time, for the totals and gradients that the whole would give."""
        objective, binder, gradients = self.objective, self._for_parts, self.buffers.gradients
        parts, singly = objective.parts(batch, self._strategy), binder.graph.one_at_a_time
        if batch.reset is not None:
            raise UsageError("This model runs one sample at a time, so it cannot carry state.")
        turns, numbers = InTurn(parts, self._strategy.sum), list[float]()
        summed = self._model.backend.xp.zeros_like(gradients.flat)
        # One loss can be divided by its weight afterwards. Several must know theirs beforehand.
        weighs_first = objective.mean and len(objective.losses) > 1

        def one_pass(number: int, part: Part) -> None:
            nonlocal numbers, summed
            binding = binder.bind(part.arrays)
            binder.reseed(*seed, self._strategy.rank, number)
            totals = self._forward(binding, part.arrays)
            if gradients:
                weights = np.ones(len(totals.losses))
                if weighs_first:
                    weights[:] = [total.weight for total in totals.losses]
                    turns.sum(weights)
                self._backward(binding, Totals([Total(0, each) for each in weights.tolist()], []))
                summed += gradients.flat
            numbers = totals.added_to(numbers)

        if not singly:
            binder.context.sum_across_ranks = turns.sum
        turns.run(one_pass)
        if not singly:
            objective.check_divisible(parts[0].arrays)
        totals = self._over_ranks(numbers)
        if gradients:
            gradients.flat[...] = summed
            self._strategy.sum(gradients.flat)
            if objective.mean and not weighs_first:
                gradients.flat /= totals.losses[0].weight or 1.0
        return totals

    def _load_state(
        self, binding: Binding, batch: Batch, carried: Mapping[str, Array], shard: Shard
    ) -> None:
        """Copy in this rank's rows of the carried state, with zeros in the rows that are reset."""
        reset, count = np.asarray(batch.reset, bool), shard.batch_size
        if reset.shape not in ((), (count,)):
            raise UsageError(f"reset must be one flag or {count}, but has shape {reset.shape}.")
        xp = self._model.backend.xp
        for name, buffer in binding.state.items():
            places = places_per_row(self._streaming, name)
            if name not in carried or reset.all():
                if not reset.all() and (lost := sorted(carried.keys() - set(binding.state))):
                    raise UsageError(
                        f"The run carries the state {lost}, but the model needs {name!r}. If a "
                        "layer has renamed a block, its migrator must do so too."
                    )
                buffer.fill(0)
            elif (rows := len(carried[name]) // places) != count:
                raise UsageError(
                    f"State is carried for {rows} rows, but the batch has {count}. "
                    "Reset every row to change the number of streams."
                )
            else:
                by_row = carried[name].reshape(count, places, *buffer.shape[1:])
                buffer[...] = by_row[shard.rows].reshape(buffer.shape)
                if reset.any():
                    buffer[xp.asarray(np.flatnonzero(reset[shard.rows].repeat(places)))] = 0

    def _advance(self, binding: Binding, arrays: Sequence[Any], steps: int) -> Binding:
        """Run the first `steps` steps again, for the state from which the next window starts."""
        early = [
            array if time is None else array[(*[slice(None)] * time, slice(steps))]
            for time, array in zip(self._streaming.input_axes, arrays, strict=False)
        ]
        shorter = self._advancer.bind(early)
        for name in shorter.state:
            shorter.state[name] = binding.state.get(name, 0)
        shorter.load(early, padded=True)
        shorter.forward()
        return shorter

    def _gather_state(self, binding: Binding, shard: Shard) -> dict[str, Array]:
        """Return the state of every row, so that a run can resume on any number of ranks."""
        state, xp = {}, self._model.backend.xp
        for name, mine in binding.next_state.items():
            places, rest = places_per_row(self._streaming, name), mine.shape[1:]
            by_row = xp.zeros((shard.batch_size, places, *rest), mine.dtype)
            by_row[shard.rows] = mine.reshape(len(mine) // places, places, *rest)
            state[name] = by_row.reshape(shard.batch_size * places, *rest)
            self._strategy.sum(state[name])
        return state
