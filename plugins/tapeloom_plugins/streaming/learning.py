"""Learning while running: predicting each chunk as it arrives, and then training on it."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.internal import Data, Live, RunState
from tapeloom_plugins.streaming.carried_state import CarriedState
from tapeloom_plugins.streaming.lengths import lengths_of
from tapeloom_plugins.streaming.scoring import in_whole_hops


class LearningStream(tl.LearningStream):
    """A view of a run's `Live` state, which a restored run replaces."""

    def __init__(self, trainer: tl.Trainer, state: RunState, carrier: CarriedState) -> None:
        self._trainer, self._state, self._carrier = trainer, state, carrier
        self._plan = plan = carrier.plan
        self._names = [source.name for source in plan.graph.inputs]
        self._has_lengths = any(lengths_of(n) for n in plan.graph.nodes if n.name in plan.stateful)
        self._live()

    def _live(self) -> Live:
        if self._state.live is None:
            self._state.live = Live(self._trainer.model.stream())
        return self._state.live

    def feed(self, inputs: Data) -> Any:
        live, arrays = self._live(), self._plan.graph.arrange(inputs)
        chunk = {name: arrays[at].copy() for at, name in enumerate(self._names)}
        if live.fed:
            self._check_joins(
                live.fed[-1], chunk, is_learned=len(live.fed) == 1 and bool(live.scored)
            )
        outputs = live.stream.feed(inputs)
        live.fed.append(chunk)
        return outputs

    def _check_joins(
        self, earlier: dict[str, tl.Array], chunk: dict[str, tl.Array], *, is_learned: bool
    ) -> None:
        untimed = (
            k for k, at in zip(self._names, self._plan.input_axes, strict=True) if at is None
        )
        is_alike = all(np.array_equal(earlier[k], chunk[k], equal_nan=True) for k in untimed)
        if not is_learned and (self._has_lengths or not is_alike):
            raise tl.UsageError(
                "The chunks between two calls of learn become one window, so they cannot have "
                "lengths, or differ in an input that has no time. Call learn after each."
            )

    def learn(
        self, targets: Data | None = None, *, weights: Data | None = None, mask: Data | None = None
    ) -> float:
        live, plan = self._live(), self._plan
        if len(live.fed) <= bool(live.scored):
            raise tl.UsageError(
                "learn trains on what was fed since its last call, but nothing was."
            )
        arrays = list(live.fed[0].values()) if len(live.fed) == 1 else self._joined(live)
        inputs = arrays[0] if len(arrays) == 1 else dict(zip(self._names, arrays, strict=True))
        batch = tl.Batch(inputs, targets, weights, mask, reset=not live.carried)
        if plan.is_plain and arrays[0].size:
            loss, live.carried = self._step(batch, live)
            live.fed = []
            return loss
        if not (steps := plan.steps_in(arrays)):
            live.fed = []
            return 0.0
        whole, starts = steps - steps % plan.hop, plan.positions(live.carried)
        batch = in_whole_hops(batch, arrays, plan, self._carrier.objective, starts, live.scored)
        loss, carried = self._step(attrs.evolve(batch, advance=whole % steps or None), live)
        live.carried, live.fed, live.scored = carried if whole else live.carried, [], steps - whole
        if live.scored:  # They are no whole hop, so the next window starts with them again.
            rest = map(np.copy, plan.between(arrays, whole, steps))
            live.fed.append(dict(zip(self._names, rest, strict=True)))
        return loss

    def _step(self, batch: tl.Batch, live: Live) -> tuple[float, dict[str, tl.Array]]:
        """Return a step's loss and the state that it leaves. The state of `fit` stays as it is."""
        state = self._state
        own, state.carried = state.carried, live.carried
        try:
            return self._trainer.step(batch), state.carried
        finally:
            state.carried = own

    def _joined(self, live: Live) -> list[tl.Array]:
        return [
            live.fed[-1][name] if at is None else np.concatenate([c[name] for c in live.fed], at)
            for name, at in zip(self._names, self._plan.input_axes, strict=True)
        ]

    def reset(self, rows: ArrayLike | slice | None = None) -> None:
        live, backend = self._live(), self._trainer.model.backend
        if rows is not None and len(live.fed) > bool(live.scored):
            raise tl.UsageError("Rows can start afresh only between windows. Call learn first.")
        live.stream.reset(rows)
        if rows is None:
            live.carried, live.fed, live.scored = {}, [], 0
        else:
            with backend.on_device():
                live.carried = self._plan.with_fresh_rows(backend.xp, live.carried, rows)
