"""The trainer, and the contract for its callbacks. Each is handed to the other."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._base.old_pickles import old_trainer_state
from tapeloom._base.settings import Positive, checked
from tapeloom._contracts.loss import Loss
from tapeloom._execution.batches import Batch, Data, Source, as_batch
from tapeloom._graph.call import Array
from tapeloom._graph.graph import Graph
from tapeloom._model.model import Model
from tapeloom._plugins.component import describe
from tapeloom._plugins.discovery import Extension
from tapeloom._plugins.registry import registry
from tapeloom._plugins.services import service, subclass
from tapeloom._snapshots.sections import FOR_USE, Snapshot
from tapeloom._snapshots.snapshot import model_snapshot
from tapeloom._training.fit import Fit, Limits
from tapeloom._training.objective import Objective, Totals, added
from tapeloom._training.plan import Selection, select
from tapeloom._training.progress import History
from tapeloom._training.state import RunState
from tapeloom._training.step import BaseTrainer
from tapeloom._training.stream import LearningStream

_Dataset: TypeAlias = Sequence[Data | None] | Batch | Source
_COPIED_FLAGS = ("restored", "half_done", "pending", "interrupted")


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


class Trainer(BaseTrainer):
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

    fitting: Fit[Callback] | None

    def evaluate(self, data: _Dataset, *, batch_size: int = 256) -> dict[str, float]:
        """Return the loss and metrics of `latest_weights` on data such as `fit` takes."""
        if self._state.updater.has_other_weights:
            for name, array in self._state.updater.weights_for_use().items():
                self._evaluation.buffers.parameters[name] = array
        source = self._source(data, batch_size, shuffle=False)
        totals: Totals = []
        carried: dict[str, Array] = {}
        for batch in source.batches(0, np.random.default_rng(self.model.seed)):
            with self.model.backend.running():
                result = self._evaluation.run(as_batch(batch), carried, (self.model.seed,))
            carried = carried if result.carried is None else result.carried
            totals = added(totals, result.totals)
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
                    service(RunLoop)(self)
            finally:
                self.fitting, self._state.stop_requested = None, False
        finally:  # An interrupt can land in the block above.
            self.fitting, self._state.stop_requested = None, False
        return History(self.progress.history)

    def stream(self) -> LearningStream:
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


class RunLoop(Protocol):
    def __call__(self, trainer: Trainer) -> None: ...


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


def state_of(trainer: Trainer) -> RunState:
    """Return the state of a trainer's run, with what runs its passes and its optimizer."""
    return trainer._state
