"""One training step as a transaction: it changes everything, or nothing."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar, cast

from tapeloom._base.errors import NonFiniteError, UsageError
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import NonNegative, Positive, checked
from tapeloom._contracts.loss import Loss
from tapeloom._contracts.optimizer import Optimizer, Schedule
from tapeloom._contracts.steps import CompiledSteps
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import Batch, Data
from tapeloom._execution.binder import Mode
from tapeloom._execution.binding import Buffers
from tapeloom._execution.tape import Gradients
from tapeloom._graph.call import Array
from tapeloom._graph.tensors import Tensor
from tapeloom._model.model import Model
from tapeloom._plugins.registry import registry
from tapeloom._training.fit import Fit
from tapeloom._training.gradients import BatchGradients, clipping_factor, take_in
from tapeloom._training.groups import Group
from tapeloom._training.objective import BatchResult, Metrics, Objective, Term, added
from tapeloom._training.plan import Plan, select
from tapeloom._training.progress import Progress
from tapeloom._training.runner import Runner
from tapeloom._training.state import RunState
from tapeloom._training.updater import Updater
from tapeloom._training.weights import Weights

_GivenLoss: TypeAlias = Loss | str | Callable[[Tensor, Tensor], Tensor]
_Value = TypeVar("_Value")


class _Delegated(Generic[_Value]):
    """An attribute of a trainer that lives, under the same name, in its `RunState`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: "BaseTrainer", owner: type | None = None) -> _Value:
        return cast(_Value, self if trainer is None else getattr(trainer._state, self._name))

    def __set__(self, trainer: "BaseTrainer", value: _Value) -> None:
        setattr(trainer._state, self._name, value)


class BaseTrainer(Picklable):
    """The part of `Trainer` that takes single steps. That class describes the arguments."""

    def __init__(
        self,
        model: Model,
        loss: _GivenLoss | Mapping[str, _GivenLoss],
        optimizer: Optimizer | str = "adam",
        *,
        plan: Plan | None = None,
        schedule: Schedule | str | None = None,
        metrics: Metrics = (),
        clip_norm: float | None = None,
        accumulate: int = 1,
        strategy: Strategy | str | None = None,
    ) -> None:
        earlier = set(vars(self))  # A subclass may have attributes of its own.
        self.model: Model = checked("A trainer's model", model, Model)
        self.optimizer = Optimizer.resolve(optimizer)
        self.plan: Plan = checked("plan", plan, Plan | None) or Plan()
        self.schedule = None if schedule is None else Schedule.resolve(schedule)
        self.clip_norm: float | None = checked("clip_norm", clip_norm, Positive[float] | None)
        self.accumulate: int = checked("accumulate", accumulate, Positive[int])
        if isinstance(strategy, str):
            strategy = registry.find("strategies", strategy)()
        self.strategy: Strategy = checked("strategy", strategy, Strategy | None) or Strategy()
        self.strategy.place(model.backend)
        self.fitting: Fit[Any] | None = None

        self._objective = objective = Objective(model.graph, loss, metrics)
        selection = select(self.plan, objective.loss_graph)
        if not selection.trained:
            raise UsageError(
                "There is nothing to train: no parameter that the plan allows reaches the loss."
            )
        self.losses: Mapping[str, Term] = objective.terms
        self.parameters = weights = Weights(model, objective.graph.parameters)
        self._buffers = buffers = Buffers.of(weights, selection.trained, selection.statistics)
        self._square_norm = model.backend.prepare_norm(buffers.gradients.flat)
        with model.backend.on_device():
            updater = Updater(
                self.optimizer,
                self.plan.groups,
                selection.groups,
                weights,
                buffers.gradients,
                model.backend,
            )
        self.groups: Mapping[str, Group] = updater.groups
        accumulated = weights.zeros_for(selection.trained if self.accumulate > 1 else ())
        ends = range(len(objective.losses))
        mode = Mode(
            True, sources=frozenset(selection.trained), seeded=ends, stopped=selection.stopped
        )
        self._training = Runner(model, objective, self.strategy, mode, buffers)
        self._state = RunState(model, self._training, updater, weights.of_losses, accumulated)
        scored = weights.zeros_for(weights) if updater.has_other_weights else weights
        self._evaluation = Runner(model, objective, self.strategy, Mode(), Buffers.of(scored))
        self._own_names = {*vars(self), "_own_names"} - earlier

    progress = _Delegated[Progress]()
    """Counters and the history."""
    kept = _Delegated[dict[str, dict[str, Array]]]()
    """Sets of weights beside the live ones, by label: `"best"` and `"average"`."""
    carried = _Delegated[dict[str, Array]]()
    """Recurrent state between batches."""

    def step(
        self,
        inputs: Data | Batch,
        targets: Data | None = None,
        *,
        weights: Data | None = None,
        mask: Data | None = None,
    ) -> float:
        """Train on one batch, and return its loss. `inputs` may be a `Batch`.

        It starts from zero state, unless it is a `Batch` with `reset`, which goes on from
        `carried`. A batch in which no item has any weight updates nothing but that state.

        Raises:
            NonFiniteError: If the loss or gradient is NaN or infinite. Nothing has changed.
        """
        batch = inputs if isinstance(inputs, Batch) else Batch(inputs, targets, weights, mask)
        state, shortcut, steps = self._state, self._training.shortcut, compiled_steps(self)
        if (
            steps
            and shortcut
            and (result := shortcut.run(steps, batch, state.carried, measure=True))
        ):
            self._commit(batch, result, is_scored=True, steps=steps)
        else:
            seed = self.model.seed, state.progress.steps
            with self.model.backend.running():
                result = self._training.run(batch, state.carried, seed)
                for callback in self.fitting.callbacks if self.fitting else ():
                    callback.on_gradients(self, self._buffers.gradients)
                result.square_norm = self._check_finite(batch, result.loss)
                self._commit(batch, result, is_scored=any(self._objective.weights(result.totals)))
        if state.half_done:
            state.progress.totals = added(state.progress.totals, result.totals)
        return result.loss

    def _commit(
        self,
        batch: Batch | None,
        result: BatchResult,
        *,
        is_scored: bool,
        steps: CompiledSteps | None = None,
    ) -> None:
        """Change the run by a result that is finite. If `steps` gave it, they do the update.

        Unless some item `is_scored`, only the carried state and the count of steps change.
        """
        state, schedule, square_norm = self._state, self.schedule, result.square_norm
        progress, updater, statistics = state.progress, state.updater, self._buffers.statistics
        is_due = is_scored and not (progress.pending_steps + 1) % self.accumulate
        factor = (
            schedule.factor(progress.updates, progress.schedule) if schedule and is_due else 1.0
        )
        if is_scored and self.accumulate > 1:
            square_norm = self._accumulate(batch, result.totals[1])
        state.begin_change()  # From here on nothing fails.
        if result.carried is not None:
            state.carried = result.carried
        for name in statistics.ranges if is_scored else ():
            self.parameters[name][...] = statistics[name]
        if steps:
            updater.count += 1
            rates = updater.rates(factor)
            steps.update(rates, updater.count, clipping_factor(self.clip_norm, square_norm))
        elif is_due:
            updater.apply(factor, clipping_factor(self.clip_norm, square_norm))
        progress.updates += is_due
        state.note_weights()
        progress.steps += 1
        # `fit` finishes its own steps.
        state.half_done = self.fitting is not None and self.fitting.stepping

    def gradients(
        self,
        inputs: Data | Batch,
        targets: Data | None = None,
        *,
        weights: Data | None = None,
        mask: Data | None = None,
    ) -> tuple[float, BatchGradients]:
        """Return the loss and each trained parameter's gradient, and change nothing."""
        batch = inputs if isinstance(inputs, Batch) else Batch(inputs, targets, weights, mask)
        runner, backend, buffers = self._training, self.model.backend, self._buffers
        shortcut, state, result = runner.shortcut, self._state, None
        if shortcut and (steps := shortcut.compiled(backend, [], False)):
            result = shortcut.run(steps, batch, state.carried, measure=False)
        if result is None:
            with backend.running():
                result = runner.run(batch, state.carried, (self.model.seed, state.progress.steps))
                self._check_finite(batch, result.loss)
        gradients = BatchGradients(buffers.gradients.copied())
        gradients.statistics = buffers.statistics.copied() if buffers.statistics.ranges else {}
        gradients.weight = result.totals[1]
        return result.loss, gradients

    def apply_gradients(
        self,
        gradients: Mapping[str, Array] | Gradients,
        *,
        statistics: Mapping[str, Array] | None = None,
        weight: float | None = None,
    ) -> None:
        """Take a step with gradients of your own. If they are refused, nothing has changed.

        Args:
            gradients: One for each trained parameter, as from `gradients` or a tape.
            statistics: Batch norm's new running statistics, or `{}` to leave them. By default,
                those that came with `gradients`.
            weight: How much this step counts among accumulated ones. By default, the weight
                that came with `gradients`, or else 1.
        """
        buffers = self._buffers
        weight = getattr(gradients, "weight", 1.0) if weight is None else weight
        weight = checked("weight", weight, NonNegative[float])
        statistics = getattr(gradients, "statistics", None) if statistics is None else statistics
        if statistics is None and buffers.statistics:
            raise UsageError(
                "This model has running statistics. Pass statistics=, from the `statistics` of "
                "what gradients or a tape returned, or {} to leave them as they are."
            )
        given = gradients.parameters if isinstance(gradients, Gradients) else gradients
        with self.model.backend.running():
            take_in("gradient", given, buffers.gradients, self.parameters)
            if statistics:
                take_in("statistic", statistics, buffers.statistics, self.parameters)
            else:
                for name, array in buffers.statistics.items():
                    array[...] = self.parameters[name]
            result = BatchResult(0.0, [0.0, weight], None, self._check_finite(None, 0.0))
            self._commit(None, result, is_scored=bool(weight or result.square_norm))

    def _check_finite(self, batch: Batch | None, loss: float) -> float:
        """Return the gradient's squared norm, if it, the loss and new statistics are finite."""
        square_norm, statistics = self._square_norm(), self._buffers.statistics
        if math.isfinite(
            loss + square_norm + (float(statistics.flat.sum()) if statistics.ranges else 0)
        ):
            return square_norm
        seed = self.model.seed, self.progress.steps
        place = (
            "in its norm"
            if batch is None
            else self._training.first_non_finite(batch, self.carried, seed)
        )
        raise NonFiniteError(
            f"Step {self.progress.steps + 1} gave a {'gradient' if math.isfinite(loss) else 'loss'}"
            f" that is not finite, {place}. "
            "Nothing was changed. Check the data for NaN, infinite or huge values, or lower the "
            "learning rate."
        )

    def _accumulate(self, batch: Batch | None, weight: float) -> float:
        """Combine the gradient with the earlier steps', and return the result's squared norm."""
        progress, earlier = self._state.progress, self._state.accumulated.flat
        gradients, total_weight = self._buffers.gradients.flat, progress.pending_weight + weight
        if progress.pending_steps:
            if self._objective.mean:  # A running mean, so that uneven batches count by weight.
                gradients -= earlier
                gradients *= weight / total_weight if total_weight else 0.0
            gradients += earlier
        square_norm = self._check_finite(batch, 0.0)
        self._state.begin_change()
        earlier[...] = gradients
        progress.pending_steps = (progress.pending_steps + 1) % self.accumulate
        progress.pending_weight = total_weight if progress.pending_steps else 0.0
        return square_norm


def compiled_steps(trainer: BaseTrainer) -> CompiledSteps | None:
    """Return whole steps on batches like the latest, if nothing has to come between their parts."""
    shortcut, fit = trainer._training.shortcut, trainer.fitting
    if shortcut is None or shortcut.is_refused or trainer.accumulate > 1:
        return None
    if (fit is not None and fit.watches_gradients) or not (
        updates := trainer._state.updater.applies()
    ):
        return None
    return shortcut.compiled(trainer.model.backend, updates, bool(trainer.clip_norm))
