"""The recurrent state that truncated BPTT carries from one batch to the next."""

from collections.abc import Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom import internal
from tapeloom.extend import Strategy
from tapeloom.internal import Binder, Binding, Buffers, Mode, NamedArrays, Objective, Shard, cached
from tapeloom_plugins.streaming.planning import plan_streaming


class CarriedState(internal.CarriedState):
    """The state of a model up to what its losses read, and of the losses."""

    def __init__(self, model: tl.Model, objective: Objective, parameters: NamedArrays) -> None:
        self._model, self._parameters = model, parameters
        scored = attrs.evolve(model.graph, outputs=objective.predictions)
        summing = [name for name, loss in objective.losses.items() if not loss.needs_target]
        self._plan = plan = plan_streaming(scored, model.dtype, summing)
        losses = objective.graph.nodes[len(model.graph.nodes) :]
        self.graph = attrs.evolve(objective.graph, nodes=(*plan.graph.nodes, *losses))
        self.stateful = plan.stateful | {node.name for node in losses}

    def load(
        self, binding: Binding, batch: tl.Batch, carried: Mapping[str, tl.Array], shard: Shard
    ) -> None:
        reset, count = np.asarray(batch.reset, bool), shard.batch_size
        if reset.shape not in ((), (count,)):
            raise tl.UsageError(f"reset must be one flag or {count}, but has shape {reset.shape}.")
        xp = self._model.backend.xp
        for name, buffer in binding.state.items():
            places = self._plan.places_per_row(name)
            if name not in carried or reset.all():
                if not reset.all() and (lost := sorted(carried.keys() - set(binding.state))):
                    raise tl.UsageError(
                        f"The run carries the state {lost}, but the model needs {name!r}. If a "
                        "layer has renamed a block, its migrator must do so too."
                    )
                buffer.fill(0)
            elif (rows := len(carried[name]) // places) != count:
                raise tl.UsageError(
                    f"State is carried for {rows} rows, but the batch has {count}. "
                    "Reset every row to change the number of streams."
                )
            else:
                by_row = carried[name].reshape(count, places, *buffer.shape[1:])
                buffer[...] = by_row[shard.rows].reshape(buffer.shape)
                if reset.any():
                    buffer[xp.asarray(np.flatnonzero(reset[shard.rows].repeat(places)))] = 0

    def after(
        self, binding: Binding, batch: tl.Batch, shard: Shard, strategy: Strategy
    ) -> dict[str, tl.Array]:
        if batch.advance is not None:
            binding = self._advance(binding, shard, batch.advance)
        state, xp = {}, self._model.backend.xp
        for name, mine in binding.next_state.items():
            places, rest = self._plan.places_per_row(name), mine.shape[1:]
            by_row = xp.zeros((shard.batch_size, places, *rest), mine.dtype)
            by_row[shard.rows] = mine.reshape(len(mine) // places, places, *rest)
            state[name] = by_row.reshape(shard.batch_size * places, *rest)
            strategy.sum(state[name])
        return state

    def _advance(self, binding: Binding, shard: Shard, steps: int) -> Binding:
        """Run the first `steps` steps again, for the state from which the next window starts."""
        early = [
            array if time is None else array[(*[slice(None)] * time, slice(steps))]
            for time, array in zip(self._plan.input_axes, shard.arrays, strict=False)
        ]
        shorter = self._advancer.bind(early)
        for name in shorter.state:
            shorter.state[name] = binding.state.get(name, 0)
        shorter.load(early, padded=True)
        shorter.forward()
        return shorter

    @cached
    def _advancer(self) -> Binder:
        """The binder for the first steps of a window, even if the inputs fix its length."""
        plan = self._plan
        inputs = tuple(
            attrs.evolve(s, shape=tuple(None if at == time else n for at, n in enumerate(s.shape)))
            for s, time in zip(plan.graph.inputs, plan.input_axes, strict=True)
        )
        graph, buffers = attrs.evolve(plan.graph, inputs=inputs), Buffers.of(self._parameters)
        return Binder(graph, buffers, self._model.backend, Mode(stateful=plan.stateful))
