"""Running a batch through an objective. Nothing here changes a trainer's state."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import Batch
from tapeloom._execution.binder import Binder, Mode
from tapeloom._execution.binding import Binding
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
from tapeloom._model.model import Model
from tapeloom._training.objective import Objective


class Runner:
    """Computes a batch's totals, its gradients if the mode has any, and the state it leaves."""

    def __init__(
        self,
        model: Model,
        objective: Objective,
        strategy: Strategy,
        mode: Mode,
        gradients: NamedArrays | None = None,
        updates: NamedArrays | None = None,
    ) -> None:
        self._model, self._objective, self._strategy = model, objective, strategy
        self._mode, self._gradients, self._updates = mode, gradients, updates
        self._binders = [self._binder(stateful=stateful) for stateful in (False, True)]
        self._advancer = Binder(model.graph, model.parameters, model.backend, Mode(stateful=True))
        self._aligned = False

    def align(self) -> None:
        """Give every rank the weights of rank 0, which steps then keep identical."""
        backend, flat = self._model.backend, self._model.parameters.flat
        if self._strategy.size > 1:
            backend.upload(flat, self._strategy.lead(lambda: backend.download(flat)))
        self._aligned = True

    def run(
        self, batch: Batch, carried: Mapping[str, Array], seed: tuple[int, ...]
    ) -> tuple[list[float], dict[str, Array] | None]:
        """Return (sum, weight) for each loss and metric over all ranks, and any new state."""
        if self._strategy.size == 1:
            return self._run(batch, carried, seed)
        with self._strategy.together():
            if not self._aligned:
                self.align()
            return self._run(batch, carried, seed)

    def _run(
        self, batch: Batch, carried: Mapping[str, Array], seed: tuple[int, ...]
    ) -> tuple[list[float], dict[str, Array] | None]:
        arrays, shard, count = self._objective.share(batch, self._strategy)
        binder = self._binders[batch.reset is not None]
        if binder.graph.one_at_a_time:
            return self._run_pieces(binder, batch, arrays, seed), None
        binding = binder.bind(arrays)
        binder.reseed(*seed, self._strategy.rank)
        if batch.reset is not None:
            self._enter(binding, batch, carried, shard, count)
        totals = self._summed(self._forward(binding, arrays))
        if self._gradients is not None:
            self._backward(binding, totals)
            self._strategy.sum(self._gradients.flat)
        if batch.reset is None:
            return totals, None
        if batch.advance is not None:
            binding = self._advance(binding, arrays, batch.advance)
        return totals, self._leave(binding, shard, count)

    def first_non_finite(
        self, batch: Batch, carried: Mapping[str, Array], seed: tuple[int, ...]
    ) -> str:
        """Repeat a failed batch on the layers' own code, to say where it first went wrong."""
        places, strategy = list(self._inspect(batch, carried, seed)), self._strategy
        faults = np.array([not finite for _, finite in places], float)
        strategy.sum(faults)  # The fault may lie in another rank's rows.
        return places[faults.nonzero()[0][0]][0] if faults.any() else "in the sum over all nodes"

    def _inspect(
        self, batch: Batch, carried: Mapping[str, Array], seed: tuple[int, ...]
    ) -> Iterable[tuple[str, bool]]:
        """Return each result's place, in the order in which they come, and whether it is finite."""
        arrays, shard, count = self._objective.share(batch, self._strategy)
        binder = self._binder(stateful=batch.reset is not None, tuned=False)
        xp, finite = self._model.backend.xp, defaultdict[str, bool](lambda: True)
        for piece in self._objective.pieces(arrays) if binder.graph.one_at_a_time else [arrays]:
            binding = binder.bind(piece)
            binder.reseed(*seed, self._strategy.rank)
            if batch.reset is not None:
                self._enter(binding, batch, carried, shard, count)
            binding.load(piece)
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
                        a is None or xp.isfinite((a * a).sum()) for a in found
                    )
        return finite.items()

    def _binder(self, **changes: Any) -> Binder:
        model, mode = self._model, attrs.evolve(self._mode, **changes)
        binder = Binder(
            self._objective.graph,
            model.parameters,
            model.backend,
            mode,
            self._gradients,
            self._updates,
        )
        if not binder.graph.one_at_a_time:  # Ranks may have different numbers of pieces.
            binder.context.sum_across_ranks = self._strategy.sum
        return binder

    def _forward(self, binding: Binding, arrays: Sequence[Any]) -> list[float]:
        objective, backend = self._objective, self._model.backend
        binding.load(arrays)
        binding.forward()
        totals: list[float] = []
        for position in range(len(objective.scales)):
            totals += binding.outputs[position].tolist()
        if objective.metrics:
            totals += objective.measure(backend.xp, binding.outputs, arrays)
        return totals

    def _backward(self, binding: Binding, totals: Sequence[float], factor: float = 1.0) -> None:
        objective = self._objective
        for position, seed in binding.seeds.items():
            weight = totals[2 * position + 1] if objective.mean else 1.0
            seed.fill(factor * objective.scales[position] / weight if weight else 0.0)
        binding.backward()

    def _summed(self, totals: list[float]) -> list[float]:
        if self._strategy.size == 1:
            return totals
        array = np.array(totals)
        self._strategy.sum(array)
        return array.tolist()  # type: ignore[no-any-return]

    def _run_pieces(
        self, binder: Binder, batch: Batch, arrays: list[Any], seed: tuple[int, ...]
    ) -> list[float]:
        """Add up single samples' gradients, each in proportion to its weight."""
        if batch.reset is not None:
            raise UsageError("This model runs one sample at a time, so it cannot carry state.")
        gradients, mean = self._gradients, self._objective.mean
        pieces = self._objective.pieces(arrays)
        total = self._model.backend.xp.zeros_like(gradients.flat) if gradients else None
        results = []
        for row, piece in enumerate(pieces):
            binding = binder.bind(piece)
            binder.reseed(*seed, self._strategy.rank, row)
            results.append(self._forward(binding, piece))
            if gradients:
                self._backward(binding, results[-1], results[-1][1] if mean else 1.0)
                total += gradients.flat
        totals = self._summed(np.sum(results, axis=0).tolist())
        if gradients:
            gradients.flat[...] = total
            self._strategy.sum(gradients.flat)
            gradients.flat /= (totals[1] or 1.0) if mean else 1.0
        return totals

    def _enter(
        self, binding: Binding, batch: Batch, carried: Mapping[str, Array], shard: Any, count: int
    ) -> None:
        """Load this rank's rows of the carried state."""
        reset = np.asarray(batch.reset, bool)
        if reset.shape not in ((), (count,)):
            raise UsageError(f"reset must be one flag or {count}, but has shape {reset.shape}.")
        xp = self._model.backend.xp
        for name, buffer in binding.state.items():
            if name not in carried or reset.all():
                buffer.fill(0)
            elif len(carried[name]) != count:
                raise UsageError(
                    f"State is carried for {len(carried[name])} rows, but the batch has {count}. "
                    "Reset every row to change the number of streams."
                )
            else:
                buffer[...] = carried[name][shard]
                if reset.any():
                    buffer[xp.asarray(np.flatnonzero(reset[shard]))] = 0

    def _advance(self, binding: Binding, arrays: Sequence[Any], steps: int) -> Binding:
        """Run the first `steps` steps again, for the state from which the next window starts."""
        early = [
            array[:, :steps] if array.ndim > 1 and not isinstance(source.shape[1], int) else array
            for source, array in zip(self._model.graph.inputs, arrays, strict=False)
        ]
        shorter = self._advancer.bind(early)
        for name in shorter.state:
            shorter.state[name] = binding.state.get(name, 0)
        shorter.load(early)
        shorter.forward()
        return shorter

    def _leave(self, binding: Binding, shard: Any, count: int) -> dict[str, Array]:
        """Return the state of every row, so that a run can resume on any number of ranks."""
        state = {}
        for name, mine in binding.next_state.items():
            state[name] = self._model.backend.xp.zeros((count, *mine.shape[1:]), mine.dtype)
            state[name][shard] = mine
            self._strategy.sum(state[name])
        return state
