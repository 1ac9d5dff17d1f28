"""The recurrent state that truncated BPTT carries from one batch to the next."""

from collections.abc import Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom import internal
from tapeloom.extend import Strategy
from tapeloom.internal import Binder, Binding, Buffers, Mode, NamedArrays, Objective, Shard
from tapeloom_plugins.formulas.contracts import Recurring
from tapeloom_plugins.streaming.planning import plan_streaming
from tapeloom_plugins.streaming.scoring import in_whole_hops

_CUT_SHORT = "cut short"  # A mark among the carried state: no window can go on from it.


@attrs.define(eq=False)
class PaddedWindow(tl.Batch):
    """A window in which some sequences end early, so that its inputs have zeros after those ends.

    Attributes:
        filled: The inputs with a real step there instead. A scan gets these, as its step may
            take a logarithm or divide.
    """

    filled: object = attrs.field(kw_only=True)


class CarriedState(internal.CarriedState):
    """The state of a model up to what its losses read, and of the losses."""

    def __init__(self, model: tl.Model, objective: Objective, parameters: NamedArrays) -> None:
        self._model, self._parameters = model, parameters
        scored = attrs.evolve(model.graph, outputs=objective.predictions)
        summing = [name for name, loss in objective.losses.items() if not loss.needs_target]
        self.plan = plan = plan_streaming(scored, model.dtype, summing)
        losses = objective.graph.nodes[len(model.graph.nodes) :]
        self._graph = attrs.evolve(objective.graph, nodes=(*plan.graph.nodes, *losses))
        self.graph, self._room = self._graph, 0
        self.stateful = frozenset([*plan.stateful, *(node.name for node in losses)])
        self.objective, self._advancers = objective, dict[int, Binder]()
        self._is_cut_short, self.is_plain = False, plan.is_plain
        self._has_scan = any(isinstance(node.layer, Recurring) for node in plan.graph.nodes)

    def prepare(self, batch: tl.Batch, carried: Mapping[str, tl.Array]) -> tl.Batch:
        plan = self.plan
        if self._has_scan and isinstance(batch, PaddedWindow):
            batch = attrs.evolve(batch, inputs=batch.filled)
        if plan.is_plain:
            return batch
        carried = {} if np.all(batch.reset) else carried
        if _CUT_SHORT in carried:
            raise _not_whole_hops(plan.hop, "the one before this was cut short")
        if (batch.advance or 0) % plan.hop:
            raise _not_whole_hops(plan.hop, f"this one advances by {batch.advance}")
        arrays = plan.graph.arrange(batch.inputs)
        steps = plan.steps_in(arrays)
        if (room := plan.room(carried, steps + plan.hop - 1)) != self._room:
            self.graph, self._room = plan.with_room(self._graph, room), room
        self._is_cut_short = bool(steps % plan.hop) and batch.advance is None
        starts = np.where(batch.reset, 0, plan.positions(carried))
        return in_whole_hops(batch, arrays, plan, self.objective, starts)

    def load(
        self, binding: Binding, batch: tl.Batch, carried: Mapping[str, tl.Array], shard: Shard
    ) -> None:
        if batch.reset is False and shard.rows == slice(None) and _copied(carried, binding.state):
            return
        reset, count = np.asarray(batch.reset, bool), shard.batch_size
        if reset.shape not in ((), (count,)):
            raise tl.UsageError(f"reset must be one flag or {count}, but has shape {reset.shape}.")
        xp = self._model.backend.xp
        for name, buffer in binding.state.items():
            places = self.plan.places_per_row(name)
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
                block = self.plan.fitted(xp, name, carried[name], buffer.shape)
                by_row = block.reshape(count, places, *buffer.shape[1:])
                buffer[...] = by_row[shard.rows].reshape(buffer.shape)
                if reset.any():
                    buffer[xp.asarray(np.flatnonzero(reset[shard.rows].repeat(places)))] = 0

    def after(
        self, binding: Binding, batch: tl.Batch, shard: Shard, strategy: Strategy
    ) -> dict[str, tl.Array]:
        if batch.advance is not None:
            binding = self._advance(binding, shard, batch.advance)
        if strategy.size == 1 and not self._is_cut_short:
            return {name: binding.next_state[name].copy() for name in binding.next_state.ranges}
        state, xp = {}, self._model.backend.xp
        for name, mine in binding.next_state.items():
            places, rest = self.plan.places_per_row(name), mine.shape[1:]
            by_row = xp.zeros((shard.batch_size, places, *rest), mine.dtype)
            by_row[shard.rows] = mine.reshape(len(mine) // places, places, *rest)
            state[name] = by_row.reshape(shard.batch_size * places, *rest)
            strategy.sum(state[name])
        return state | {_CUT_SHORT: xp.zeros(0)} if self._is_cut_short else state

    def _advance(self, binding: Binding, shard: Shard, steps: int) -> Binding:
        """Run the first `steps` steps again, for the state from which the next window starts."""
        early = self.plan.between(shard.arrays, 0, steps)
        shorter = self._advancer().bind(early)
        for name in shorter.state:
            shorter.state[name] = binding.state.get(name, 0)
        shorter.load(early, padded=True)
        shorter.forward()
        return shorter

    def _advancer(self) -> Binder:
        """Return the binder for the first steps of a window, even if the inputs fix its length."""
        plan = self.plan
        if self._room not in self._advancers:
            inputs = tuple(
                attrs.evolve(s, shape=tuple(None if at == t else n for at, n in enumerate(s.shape)))
                for s, t in zip(plan.graph.inputs, plan.input_axes, strict=True)
            )
            graph = attrs.evolve(plan.with_room(plan.graph, self._room), inputs=inputs)
            buffers, mode = Buffers.of(self._parameters), Mode(stateful=plan.stateful)
            self._advancers = {self._room: Binder(graph, buffers, self._model.backend, mode)}
        return self._advancers[self._room]


def _copied(carried: Mapping[str, tl.Array], state: NamedArrays) -> bool:
    """Copy every block as it is, or return False at the first that does not fit."""
    for name in state.ranges:
        if (block := carried.get(name)) is None or block.shape != (buffer := state[name]).shape:
            return False
        buffer[...] = block
    return True


def _not_whole_hops(hop: int, fault: str) -> tl.UsageError:
    return tl.UsageError(
        f"Windows that carry this model's state must be whole hops of {hop} steps, but {fault}. "
        f"Make the interval and the depth multiples of {hop}."
    )
