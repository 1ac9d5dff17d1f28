"""The trainer, with one step as a transaction, and the contract for its callbacks."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar, cast

import attrs
import numpy as np
from numpy.typing import ArrayLike

from tapeloom._base.errors import NonFiniteError, UsageError
from tapeloom._base.old_pickles import old_trainer_state
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import NonNegative, Positive, checked
from tapeloom._contracts.loss import Loss
from tapeloom._contracts.optimizer import Optimizer, Schedule
from tapeloom._contracts.steps import CompiledSteps
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import (
    Batch,
    Data,
    Source,
    as_batch,
)
from tapeloom._execution.binder import Mode
from tapeloom._execution.binding import Buffers
from tapeloom._execution.tape import Gradients
from tapeloom._graph.call import Array
from tapeloom._graph.graph import Graph
from tapeloom._graph.tensors import Tensor
from tapeloom._model.model import Model
from tapeloom._plugins.component import describe
from tapeloom._plugins.discovery import Extension
from tapeloom._plugins.registry import registry
from tapeloom._plugins.services import service, subclass
from tapeloom._snapshots.sections import FOR_USE, Snapshot
from tapeloom._snapshots.snapshot import model_snapshot
from tapeloom._training.fit import Fit, Limits
from tapeloom._training.gradients import BatchGradients, clipping_factor, take_in
from tapeloom._training.groups import Group
from tapeloom._training.objective import Metrics, Objective, Term
from tapeloom._training.plan import Plan, Selection, select
from tapeloom._training.progress import History, Progress
from tapeloom._training.runner import CarriedState, Runner
from tapeloom._training.state import RunState
from tapeloom._training.totals import Total, Totals
from tapeloom._training.updater import Updater
from tapeloom._training.weights import Weights

_GivenLoss: TypeAlias = Loss | str | Callable[[Tensor, Tensor], Tensor]
_Dataset: TypeAlias = Sequence[Data | None] | Batch | Source
_COPIED_FLAGS = ("restored", "half_done", "pending", "interrupted")
_Value = TypeVar("_Value")


class Callback(Extension):
    """An object that `fit` tells of each event. Override the methods that you need.

    Its state is saved under its class's name, so a renamed class starts afresh in an old run.
    """

    _kind = "callbacks"

    resumes: ClassVar[bool] = False
    """Whether it restores the trainer in `on_start`. If so it starts first and ends last."""

    def state(self) -> object:
        """Return what to save with the run: plain data and arrays, or None."""
        return None

    def restore(self, state: Any) -> None:
        """Take back what `state` returned, before `on_start`."""

    def on_start(self, trainer: "Trainer") -> None:
        """`fit` has been called, for a new run or a resumed one."""

    def should_stop(self, trainer: "Trainer") -> bool:
        """Return true to end `fit` before the next step."""
        return False

    def on_gradients(self, trainer: "Trainer", gradients: Mapping[str, Array]) -> None:
        """A batch's gradients are ready, by parameter. They can be changed in place."""

    def on_step(self, trainer: "Trainer", loss: float) -> None:
        """A step has been taken."""

    def on_record(self, trainer: "Trainer", record: dict[str, float]) -> None:
        """A record has been added to the history. Figures of your own can go in it."""

    def on_settled(self, trainer: "Trainer") -> None:
        """Every callback has seen the step or epoch, so a save made now resumes exactly."""

    def on_end(self, trainer: "Trainer") -> None:
        """`fit` is ending without an error."""

    def close(self) -> None:
        """`fit` is over, with or without an error."""


class _Delegated(Generic[_Value]):
    """An attribute of a trainer that lives, under the same name, in its `RunState`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: "Trainer", owner: type | None = None) -> _Value:
        return cast(_Value, self if trainer is None else getattr(trainer._state, self._name))

    def __set__(self, trainer: "Trainer", value: _Value) -> None:
        setattr(trainer._state, self._name, value)


class Trainer(Picklable):
    """A model with a loss and an optimizer. It trains `model` in place.

    Args:
        loss: For every output, or a dict by output or node name. A function of (prediction,
            target) that gives each item's loss is a loss too.
        optimizer: An optimizer or its name.
        plan: What trains, and with which settings. By default, everything.
        schedule: A factor on the rates.
        metrics: For every output with a target, or a dict of lists by output name.
        clip_norm: Scale the whole gradient down to this norm if it is longer.
        accumulate: Update once in this many steps, from their combined gradient.
        strategy: How processes share the run, such as `"mpi"`.

    Attributes:
        groups: The plan's groups and `"default"`. Their settings can be changed at any time.
        losses: Each loss by its output's name. Its `scale` can be changed at any time.
        parameters: Writable arrays by name: the model's, and those of the losses.
        fitting: While `fit` runs, its limits and callbacks.
    """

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
        self.fitting: Fit[Callback] | None = None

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
        self._state = RunState(model, updater, weights.of_losses, self.losses, accumulated)
        ends = range(len(objective.losses))
        mode = Mode(
            True, sources=frozenset(selection.trained), seeded=ends, stopped=selection.stopped
        )
        self._training = Runner(model, objective, self.strategy, mode, buffers)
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
        if (loss := self._quick_step(batch)) is not None:
            return loss
        state, statistics = self._state, self._buffers.statistics
        progress = state.progress
        with self.model.backend.running():
            result = self._training.run(batch, state.carried, (self.model.seed, progress.steps))
            loss = self._objective.loss(result.totals)
            for callback in self.fitting.callbacks if self.fitting else ():
                callback.on_gradients(self, self._buffers.gradients)
            square_norm = self._check_finite(batch, loss)
            scored = result.totals.has_weight()
            if scored and self.accumulate > 1:
                square_norm = self._accumulate(batch, result.totals.losses[0].weight)
            state.begin_change()  # From here on nothing fails.
            if result.carried is not None:
                state.carried = result.carried
            for name in statistics.ranges if scored else ():
                self.parameters[name][...] = statistics[name]
            if scored and not progress.pending_steps:
                self._update(square_norm)
            state.note_weights()
        progress.steps += 1
        if self.fitting is not None and self.fitting.stepping:  # `fit` finishes its own steps.
            progress.totals = result.totals.added_to(progress.totals)
        else:
            state.half_done = False
        return loss

    def _quick_step(self, batch: Batch) -> float | None:
        """Do the same in two compiled calls, or return None if the batch is at all unusual."""
        state, runner, schedule = self._state, self._training, self.schedule
        if runner.objective.metrics or (steps := compiled_steps(self)) is None:
            return None
        if (found := runner.repeat(steps, batch, state.carried)) is None:
            return None
        (loss, total, weight, square_norm, carried), updater, progress = (
            found,
            state.updater,
            state.progress,
        )
        rates = updater.rates(
            schedule.factor(progress.updates, progress.schedule) if schedule else 1.0
        )
        state.begin_change()
        if carried is not None:
            state.carried = carried
        updater.count += 1
        steps.update(rates, updater.count, clipping_factor(self.clip_norm, square_norm))
        state.note_weights()
        progress.updates += 1
        progress.steps += 1
        if self.fitting is not None and self.fitting.stepping:
            progress.totals = Totals([Total(total, weight)], []).added_to(progress.totals)
        else:
            state.half_done = False
        return loss

    def _update(self, square_norm: float) -> None:
        """Run the optimizer, with the schedule's factor on the rates and the gradient clipped."""
        progress, schedule = self._state.progress, self.schedule
        self._state.updater.apply(
            schedule.factor(progress.updates, progress.schedule) if schedule else 1.0,
            clipping_factor(self.clip_norm, square_norm),
        )
        progress.updates += 1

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
        steps = runner.shortcut and runner.shortcut.compiled(backend, [], False)
        if found := steps and runner.repeat(steps, batch, self._state.carried):
            gradients = BatchGradients(buffers.gradients.copied())
            gradients.statistics, gradients.weight = {}, found[2]
            return found[0], gradients
        with backend.running():
            result = runner.run(batch, self.carried, (self.model.seed, self.progress.steps))
            loss = self._objective.loss(result.totals)
            self._check_finite(batch, loss)
            gradients = BatchGradients(buffers.gradients.copied())
        gradients.statistics = buffers.statistics.copied()
        gradients.weight = result.totals.losses[0].weight
        return loss, gradients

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
        buffers, progress = self._buffers, self.progress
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
            buffers.statistics.flat.fill(0)  # A batch that failed may have left NaN here.
            if statistics:
                take_in("statistic", statistics, buffers.statistics, self.parameters)
            square_norm = self._check_finite(None, 0.0)
            scored = bool(weight or square_norm)
            if scored and self.accumulate > 1:
                square_norm = self._accumulate(None, weight)
            self._state.begin_change()
            for name in buffers.statistics if statistics and scored else ():
                self.parameters[name] = buffers.statistics[name]
            if scored and not progress.pending_steps:
                self._update(square_norm)
            self._state.note_weights()
        progress.steps += 1
        self._state.half_done = self.fitting is not None and self.fitting.stepping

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

    def evaluate(self, data: _Dataset, *, batch_size: int = 256) -> dict[str, float]:
        """Return the loss and metrics of `latest_weights` on data such as `fit` takes."""
        if self._state.updater.has_other_weights:
            for name, array in self._state.updater.weights_for_use().items():
                self._evaluation.buffers.parameters[name] = array
        source = self._source(data, batch_size, shuffle=False)
        totals: list[float] = []
        carried: dict[str, Array] = {}
        for batch in source.batches(0, np.random.default_rng(self.model.seed)):
            with self.model.backend.running():
                result = self._evaluation.run(as_batch(batch), carried, (self.model.seed,))
            carried = carried if result.carried is None else result.carried
            totals = result.totals.added_to(totals)
        if not totals:
            raise UsageError("The data to evaluate gave no batches.")
        return self._objective.figures(totals)

    def fit(
        self,
        data: _Dataset,
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        max_seconds: float | None = None,
        validation: _Dataset | None = None,
        validate_every: int | None = None,
        callbacks: Sequence[Callback] = (),
        checkpoints: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
        allow_changes: bool = False,
    ) -> History:
        """Train until a limit or a callback stops it, and return the run's whole history.

        Args:
            data: `(inputs, targets)`, `(inputs, targets, weights)`, a `Batch`, or a `Source`.
                Lists of sequences of different lengths can stand for arrays.
            batch_size: Rows in a step, unless `data` is a source.
            shuffle: Whether each epoch has an order of its own, unless `data` is a source.
            max_epochs: The run's total, earlier calls included. On other data than the last
                call's, limits that are already reached count from that data's start.
            max_steps: Likewise in steps.
            max_seconds: A limit on this call alone.
            validation: Data to evaluate for each record of the history.
            validate_every: Record once in this many steps, and not after each epoch.
            callbacks: Told of each event in this order.
            checkpoints: A run folder to save in, and to resume from if it holds a checkpoint.
            save_every: Save once in this many steps, and not after each epoch.
            allow_changes: Carry on from a checkpoint even if the data or settings differ.
        """
        callbacks = list(checked("callbacks", callbacks, tuple[Callback, ...]))
        limits = Limits(max_epochs, max_steps, max_seconds)
        if limits == Limits() and not callbacks:
            raise UsageError("fit would never end. Give max_epochs, max_steps or max_seconds.")
        if checkpoints is not None:
            callbacks.append(
                registry.find("callbacks", "tapeloom:Checkpoints")(checkpoints, every=save_every)
            )
        elif save_every is not None:
            raise UsageError("save_every needs a folder to save in. Give checkpoints too.")
        if self.fitting is not None:
            raise UsageError("This trainer is already fitting. Use one trainer for each thread.")
        fit = Fit(
            self._source(data, batch_size, shuffle),
            None if validation is None else self._source(validation, max(batch_size, 64), False),
            checked("validate_every", validate_every, Positive[int] | None),
            limits,
            sorted(callbacks, key=lambda callback: not callback.resumes),
            allow_changes,
            self._state,
        )
        try:
            try:
                self.fitting = fit
                with self.strategy.together(), self.model.backend.on_device():
                    service(RunLoop)(self, self._training)
            finally:
                self.fitting, self._state.stop_requested = None, False
        finally:  # An interrupt can land in the block above.
            self.fitting, self._state.stop_requested = None, False
        return History(self.progress.history)

    def stream(self) -> "LearningStream":
        """Return the trainer's stream, which predicts as a signal arrives and learns from it.

        Its state is the trainer's, and is saved with that. So every call gives the same stream.
        """
        return subclass(LearningStream)(self, self._state, self._training.carrier)

    def stop(self) -> None:
        """Ask `fit` to end after the steps in hand. Safe from another thread or signal handler."""
        self._state.stop_requested = True

    def latest_weights(self) -> dict[str, Array]:
        """Return the model's present weights in the form for use, to read or to copy.

        They are the live arrays, unless the optimizer trains at another point than it ships.
        """
        return self._state.latest_weights()

    def best_model(self) -> Model:
        """Return a copy of the model with the weights for use: best, or averaged, or latest."""
        model = self.model.clone()
        kept = self._state.present_kept()
        weights = next(filter(None, map(kept.get, FOR_USE)), None) or self.latest_weights()
        for name, array in weights.items():
            model.parameters[name] = array
        return model

    def restore(self, snapshot: Snapshot, *, allow_changes: bool = False) -> None:
        """Take up a saved run's state, or raise an error that names what differs from it."""
        service(Restore)(self, self._state, snapshot, self._snapshot(), allow_changes)

    def _settings(self) -> dict[str, Any]:
        """Return the arguments that make a trainer like this one."""
        objective = self._objective
        return {
            "loss": {k: v if isinstance(v, Loss) else v.graph for k, v in objective.losses.items()},
            "optimizer": self.optimizer,
            "plan": self.plan,
            "schedule": self.schedule,
            "metrics": {name: list(each.values()) for name, each in objective.metrics.items()},
            "clip_norm": self.clip_norm,
            "accumulate": self.accumulate,
        }

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy the settings and the state, but not the buffers, which hold addresses."""
        state = self._state
        return {
            "arguments": {"model": self.model, "strategy": self.strategy, **self._settings()},
            "sections": self._sections(),
            "flags": {name: getattr(state, name) for name in _COPIED_FLAGS},
            "added": {
                name: value for name, value in vars(self).items() if name not in self._own_names
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_trainer_state(state) if "run" in state else state
        Trainer.__init__(self, **state["arguments"])
        with self.model.backend.on_device():
            self._state.load(state["sections"])
        for name, flag in copy.deepcopy(state["flags"]).items():
            setattr(self._state, name, flag)
        vars(self).update(state["added"])

    def _sections(self) -> Snapshot:
        """Return the state of the run, with that of any callbacks that are running."""
        sections = self._state.sections()
        if self.fitting is not None:
            states = self.progress.callbacks | self.fitting.callback_states()
            sections["trainer"]["progress"]["callbacks"] = states
        return sections

    def _snapshot(self) -> Snapshot:
        """Return the state of the run, with the settings and the machine that it depends on."""
        snapshot, settings = model_snapshot(self.model) | self._sections(), self._settings()
        objective, backend = self._objective, self.model.backend
        settings["plan"] = attrs.asdict(self.plan, recurse=False)
        settings["loss"] = {
            name: loss if isinstance(loss, Loss) else loss.saved()
            for name, loss in objective.losses.items()
        }
        environment = {  # What decides how sums are rounded, besides the run itself.
            "processor": backend.processor(),
            "backend": backend.name,
            "threads": backend.threads,
            "ranks": self.strategy.size,
        }
        run = {"settings": describe(settings), **snapshot["trainer"], "environment": environment}
        snapshot["trainer"] = run | {"groups": describe(run["groups"])}
        return snapshot

    def _source(self, data: _Dataset, batch_size: int, shuffle: bool) -> Source:
        if not isinstance(data, Source):
            size = checked("batch_size", batch_size, Positive[int])
            data = service(AsSource)(self._objective, as_batch(data), size, bool(shuffle))
        return data.for_rank(self.strategy)


class LearningStream:
    """Predicting and training on one signal as it arrives. `Trainer.stream` gives one."""

    def __init__(self, trainer: Trainer, state: RunState, carrier: CarriedState) -> None: ...

    def feed(self, inputs: Data) -> Any:
        """Return the outputs for a chunk, as `Stream.feed` does, and keep it for `learn`."""
        raise NotImplementedError

    def learn(
        self, targets: Data | None = None, *, weights: Data | None = None, mask: Data | None = None
    ) -> float:
        """Take one step on what was fed since the last call, and return its loss.

        `targets` are for the outputs that `feed` gave. If it fails, nothing has changed.
        """
        raise NotImplementedError

    def reset(self, rows: ArrayLike | slice | None = None) -> None:
        """Start some rows afresh, as `Stream.reset` does. With none, drop what is not learned."""
        raise NotImplementedError


class RunLoop(Protocol):
    def __call__(self, trainer: Trainer, runner: Runner) -> None: ...


class Restore(Protocol):
    def __call__(
        self,
        trainer: Trainer,
        state: RunState,
        saved: Snapshot,
        live: Snapshot,
        allow_changes: bool,
    ) -> None: ...


class AsSource(Protocol):
    def __call__(self, objective: Objective, data: Batch, size: int, shuffle: bool) -> Source: ...


def training_graph(trainer: Trainer) -> tuple[Graph, Selection]:
    """Return what a trainer differentiates, and what its plan comes to for that graph.

    The graph's inputs are the model's, then a target, weights and a mask for each of
    `trainer.losses`. It has an output for each of those too: [Σ weight·loss, Σ weight].
    The selection lists the parameters that are `trained`, the `statistics` that are updated and
    the nodes that are `stopped`.
    """
    graph = trainer._objective.loss_graph
    return graph, select(trainer.plan, graph)


def compiled_steps(trainer: Trainer) -> CompiledSteps | None:
    """Return whole steps on batches like the latest, if nothing has to come between their parts."""
    shortcut, fit = trainer._training.shortcut, trainer.fitting
    if shortcut is None or shortcut.is_refused or trainer.accumulate > 1:
        return None
    if (fit is not None and fit.watches_gradients) or not (
        updates := trainer._state.updater.applies()
    ):
        return None
    return shortcut.compiled(trainer.model.backend, updates, bool(trainer.clip_norm))


def parts_of(trainer: Trainer) -> tuple[Runner, Updater]:
    """Return what runs a trainer's passes, and what runs its optimizer."""
    return trainer._training, trainer._state.updater


def carrier_of(trainer: Trainer) -> CarriedState:
    """Return what carries a trainer's recurrent state from one batch to the next."""
    return trainer._training.carrier
