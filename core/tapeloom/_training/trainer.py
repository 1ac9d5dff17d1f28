"""The trainer: one step as a transaction, and the state that steps change."""

import math
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tapeloom._base.errors import NonFiniteError, UsageError
from tapeloom._base.settings import Positive, checked
from tapeloom._contracts.loss import Loss
from tapeloom._contracts.metric import Metric
from tapeloom._contracts.optimizer import Optimizer, Schedule
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import ArraySource, Batch, Source, as_arrays, as_batch, count_rows
from tapeloom._execution.binder import Mode
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
from tapeloom._model.model import Model
from tapeloom._plugins.registry import registry
from tapeloom._snapshots.upgrade import Snapshot
from tapeloom._training import resume as _resume
from tapeloom._training.callback import Callback
from tapeloom._training.fit import Fit, Limits
from tapeloom._training.objective import Objective
from tapeloom._training.plan import Plan, select
from tapeloom._training.progress import History, Progress
from tapeloom._training.runner import Runner
from tapeloom._training.updater import Group, Updater, with_settings


class Trainer:
    """Trains `model` in place.

    Args:
        loss: For every output, or a dict by output or node name.
        optimizer: An optimizer or its name.
        plan: What trains, and with which settings. By default, everything.
        schedule: A factor on the rates.
        metrics: For every output with a target, or a dict of lists by output name.
        clip_norm: Scale the whole gradient down to this norm if it is longer.
        accumulate: Update once in this many steps, from their combined gradient.
        strategy: How processes share the run, such as `"mpi"`.

    Attributes:
        groups: The plan's groups and `"default"`. Their settings can be changed at any time.
        progress: Counters and the history.
        kept: Weights kept beside the live ones, by label: `"best"` and `"average"`.
        carried: Recurrent state between batches.
        fitting: While `fit` runs, its limits and callbacks.
    """

    def __init__(
        self,
        model: Model,
        loss: Loss | str | Mapping[str, Loss | str],
        optimizer: Optimizer | str = "adam",
        *,
        plan: Plan | None = None,
        schedule: Schedule | str | None = None,
        metrics: Sequence[Metric | str] | Mapping[str, Sequence[Metric | str]] = (),
        clip_norm: float | None = None,
        accumulate: int = 1,
        strategy: Strategy | str | None = None,
    ) -> None:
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
        self.progress = Progress()
        self.kept: dict[str, dict[str, Array]] = {}
        self.carried: dict[str, Array] = {}
        self.fitting: Fit | None = None
        self._restored = self._stop_requested = False
        self._totals: list[float] = []

        self._objective = objective = Objective(model.graph, loss, metrics)
        selection = select(self.plan, objective.loss_graph)
        if not selection.trained:
            raise UsageError(
                "There is nothing to train: no parameter that the plan allows reaches the loss."
            )
        self._gradients = self._buffers(selection.trained)
        self._accumulated = self._buffers(selection.trained if self.accumulate > 1 else [])
        self._statistics = self._buffers(selection.statistics)
        self._square_norm = model.backend.prepare_norm(self._gradients.flat)
        groups = {}
        for name, members in selection.groups.items():
            settings = dict(self.plan.groups.get(name, {}))
            settings.pop("parameters", None)
            groups[name] = with_settings(self.optimizer, settings), members
        self._updater = Updater(groups, model.parameters, self._gradients, model.backend)
        self.groups: Mapping[str, Group] = self._updater.groups
        ends = range(len(objective.losses))
        mode = Mode(
            True, sources=frozenset(selection.trained), seeded=ends, stopped=selection.stopped
        )
        self._training = Runner(
            model, objective, self.strategy, mode, self._gradients, self._statistics
        )
        self._evaluation = Runner(model, objective, self.strategy, Mode())

    def _buffers(self, names: Sequence[str]) -> NamedArrays:
        shapes = {name: self.model.parameters[name].shape for name in names}
        return NamedArrays(shapes, self.model.dtype, self.model.backend)

    def step(
        self, inputs: Any, targets: Any = None, *, weights: Any = None, mask: Any = None
    ) -> float:
        """Train on one batch from zero state, and return its loss. `inputs` may be a `Batch`.

        Raises:
            NonFiniteError: If the loss or gradient is NaN or infinite. Nothing has changed.
        """
        batch = inputs if isinstance(inputs, Batch) else Batch(inputs, targets, weights, mask)
        progress = self.progress
        with self.model.backend.running():
            loss, square_norm, carried = self._differentiate(batch)
            if self.accumulate > 1:
                square_norm = self._accumulate(batch)
            if carried is not None:
                self.carried = carried
            for name in self._statistics.ranges:
                self.model.parameters[name][...] = self._statistics[name]
            if not progress.pending_steps:
                rate = (
                    self.schedule.factor(progress.updates, progress.schedule)
                    if self.schedule
                    else 1.0
                )
                clip = self.clip_norm
                self._updater.apply(
                    rate, min(1.0, clip / (math.sqrt(square_norm) + 1e-6)) if clip else 1.0
                )
                progress.updates += 1
        progress.steps += 1
        return loss

    def gradients(
        self, inputs: Any, targets: Any = None, *, weights: Any = None, mask: Any = None
    ) -> tuple[float, dict[str, Array]]:
        """Return the loss and each trained parameter's gradient, and change nothing."""
        batch = inputs if isinstance(inputs, Batch) else Batch(inputs, targets, weights, mask)
        with self.model.backend.running():
            return self._differentiate(batch)[0], self._gradients.copied()

    def _differentiate(self, batch: Batch) -> tuple[float, float, dict[str, Array] | None]:
        """The read-only half of a step."""
        self._totals, carried = self._training.run(
            batch, self.carried, (self.model.seed, self.progress.steps)
        )
        loss, square_norm = self._objective.loss(self._totals), self._square_norm()
        probe = loss + square_norm
        if self._statistics.ranges:
            probe += float(self._statistics.flat.sum())
        if not math.isfinite(probe):
            raise self._non_finite("loss" if not math.isfinite(loss) else "gradient", batch)
        return loss, square_norm, carried

    def _non_finite(self, what: str, batch: Batch) -> NonFiniteError:
        seed = self.model.seed, self.progress.steps
        return NonFiniteError(
            f"Step {self.progress.steps + 1} gave a {what} that is not finite, "
            f"{self._training.first_non_finite(batch, self.carried, seed)}. Nothing was changed. "
            "Check the data for NaN, infinite or huge values, or lower the learning rate."
        )

    def _accumulate(self, batch: Batch) -> float:
        """Fold the gradient into the running one, which is left in the gradient buffer."""
        progress, gradients, earlier = self.progress, self._gradients.flat, self._accumulated.flat
        weight = progress.pending_weight + self._totals[1]
        if progress.pending_steps:
            if self._objective.mean:  # A running mean, so that uneven batches count by weight.
                gradients -= earlier
                gradients *= self._totals[1] / weight if weight else 0.0
            gradients += earlier
        if not math.isfinite(square_norm := self._square_norm()):
            raise self._non_finite("gradient", batch)
        earlier[...] = gradients
        progress.pending_steps = (progress.pending_steps + 1) % self.accumulate
        progress.pending_weight = weight if progress.pending_steps else 0.0
        return square_norm

    def evaluate(self, data: Any, *, batch_size: int = 256) -> dict[str, float]:
        """Return the loss and metrics of the live weights on data such as `fit` takes."""
        source = self._source(data, batch_size, shuffle=False)
        totals: list[float] = []
        carried: dict[str, Array] = {}
        for batch in source.batches(0, np.random.default_rng(self.model.seed)):
            with self.model.backend.running():
                found, state = self._evaluation.run(as_batch(batch), carried, (self.model.seed,))
            carried = carried if state is None else state
            totals = list(map(operator.add, totals, found)) if totals else found
        if not totals:
            raise UsageError("The data to evaluate gave no batches.")
        return self._objective.figures(totals)

    def fit(
        self,
        data: Any,
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        max_seconds: float | None = None,
        validation: Any = None,
        validate_every: int | None = None,
        callbacks: Sequence[Callback] = (),
        checkpoints: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
        allow_changes: bool = False,
    ) -> History:
        """Train until a limit or a callback stops it, and return the run's whole history.

        Args:
            data: `(inputs, targets)`, `(inputs, targets, weights)`, a `Batch`, or a `Source`.
            batch_size: Rows in a step, unless `data` is a source.
            shuffle: Whether each epoch has an order of its own, unless `data` is a source.
            max_epochs: The run's total, earlier calls included.
            max_steps: Likewise.
            max_seconds: For this call.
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
                registry.find("callbacks", "Checkpoints")(checkpoints, every=save_every)
            )
        elif save_every is not None:
            raise UsageError("save_every needs a folder to save in. Give checkpoints too.")
        if self.fitting is not None:
            raise UsageError("This trainer is already fitting. Use one trainer for each thread.")
        self.fitting = Fit(
            self,
            self._source(data, batch_size, shuffle),
            None if validation is None else self._source(validation, max(batch_size, 64), False),
            checked("validate_every", validate_every, Positive[int] | None),
            limits,
            sorted(callbacks, key=lambda callback: not callback.resumes),
            allow_changes,
        )
        try:
            with self.strategy.together():
                self.fitting.run()
        finally:
            self.fitting, self._stop_requested = None, False
        return History(self.progress.history)

    def stop(self) -> None:
        """Ask `fit` to end after the step in hand. Safe from another thread or a signal handler."""
        self._stop_requested = True

    def best_model(self) -> Model:
        """Return a copy of the model with the weights for use: best, or averaged, or live."""
        model = self.model.clone()
        for name, array in (self.kept.get("best") or self.kept.get("average") or {}).items():
            model.parameters[name] = array
        return model

    def restore(self, snapshot: Snapshot, *, allow_changes: bool = False) -> None:
        """Take up a saved run's state, or raise an error that names what differs from it."""
        _resume.restore(self, snapshot, allow_changes)

    def _source(self, data: Any, batch_size: int, shuffle: bool) -> Source:
        if isinstance(data, Source):
            return data.for_rank(self.strategy)
        whole = as_arrays(as_batch(data))
        count = count_rows(self._objective.arrange(whole), self._objective.axes)
        return ArraySource(
            whole, count, checked("batch_size", batch_size, Positive[int]), bool(shuffle)
        )
