"""The state of a run: everything besides the model's weights that one step leaves to the next."""

from collections.abc import Mapping

import attrs
import numpy as np

from tapeloom._execution.batches import digest
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
from tapeloom._model.model import Model, Stream
from tapeloom._snapshots.sections import Arrays, Snapshot
from tapeloom._training.progress import Progress
from tapeloom._training.runner import Runner
from tapeloom._training.updater import Updater


@attrs.define(eq=False)
class Live:
    """Where `Trainer.stream` has got to.

    Attributes:
        stream: What predicts.
        carried: The recurrent state from which the next window trains.
        fed: That window's chunks so far, each by input.
        scored: How many of its steps the last window had too, as they were no whole hop.
    """

    stream: Stream
    carried: Arrays = attrs.Factory(dict)
    fed: list[Arrays] = attrs.Factory(list)
    scored: int = 0


@attrs.define(eq=False)
class RunState:
    """A run's state, which can be copied out as the sections of a snapshot, and in again.

    Attributes:
        model: The model that the run trains.
        runner: What runs its passes. Its objective has the losses, with their scales as they stand.
        updater: The optimizer's groups and state.
        loss_parameters: The parameters of the losses.
        accumulated: The combined gradient of the steps since the last update.
        progress: Counters and the history.
        kept: Sets of weights beside the live ones, by label.
        carried: Recurrent state between batches.
        live: That of learning while running, if it has begun.
        first_weights: A hash of the weights before the first step, once that has been taken.
        restored: Whether it came from a snapshot and has not been given data since.
        stop_requested: Whether `fit` should end before its next step. This is not saved.
        half_done: Whether an interrupt came while the state was being changed.
        pending: What `fit` has yet to do about the latest step or epoch, as plain data.
        interrupted: Whether the latest `fit` ended in an interrupt.
        cursor: Where the latest `fit` stopped in its source. This is not saved.
    """

    model: Model
    runner: Runner
    updater: Updater
    loss_parameters: NamedArrays
    accumulated: NamedArrays
    progress: Progress = attrs.Factory(Progress)
    kept: dict[str, Arrays] = attrs.Factory(dict)
    carried: Arrays = attrs.Factory(dict)
    live: Live | None = None
    first_weights: str | None = None
    restored: bool = False
    stop_requested: bool = False
    half_done: bool = False
    pending: Mapping[str, object] | None = None
    interrupted: bool = False
    cursor: object = None
    _stepped: Array | None = None  # The weights as the last step left them, while one is averaged.

    def began_from(self) -> str | None:
        """Return the hash of the first weights, or None if an older release began the run."""
        if self.progress.steps or self.half_done:
            return self.first_weights
        present = weights_digest(self.model.parameters.on_host())
        # A model that an interrupted `fit` left is still that run's, whichever trainer has it.
        return self.model._origins.get(present, present)

    def begin_change(self) -> None:
        """Note that a step is about to change the state. Whoever finishes it resets `half_done`."""
        if not self.progress.steps:
            self.first_weights = self.began_from()
        self.half_done = True
        if self._stepped is not None:
            self.kept = self.present_kept()

    def note_weights(self) -> None:
        """Remember the weights, so that the average can follow any that are then set by hand."""
        self._stepped = self.model.parameters.flat.copy() if "average" in self.kept else None

    def watch_average(self) -> None:
        """Start to do so, if a callback has begun an average since the last step."""
        if self._stepped is None and self.kept:
            self.note_weights()

    def present_kept(self) -> dict[str, Arrays]:
        """Return `kept`, with an average that has started again wherever weights were replaced.

        A parameter counts as replaced if it was moved by hand over half as far as the average lay
        from it. A smaller change, as from clipping after each step, is averaged like an update.
        """
        live, before, average = self.model.parameters, self._stepped, self.kept.get("average")
        on_device = self.model.backend.on_device
        with on_device():
            if before is None or average is None or (live.flat == before).all():
                return self.kept
        replaced = {}
        with on_device(), np.errstate(invalid="ignore"):  # A constant may be infinite.
            for name, array in live.items():
                old = before[live.ranges[name]].reshape(array.shape)
                is_near = 2 * abs(array - old).sum() <= abs(average[name] - old).sum()
                if not is_near and (array != old).any() and (array != average[name]).any():
                    replaced[name] = array.copy()
        trained = (name for group in self.updater.groups.values() for name in group.parameters)
        if all(name in replaced or name not in live for name in trained):
            return {label: weights for label, weights in self.kept.items() if label != "average"}
        return self.kept | {"average": average | replaced}

    def note_origin(self, first_weights: str) -> None:
        """Let the model's present weights count as those of the run that began from these."""
        self.first_weights = first_weights
        self.model._origins = {weights_digest(self.model.parameters.on_host()): first_weights}

    def sections(self) -> Snapshot:
        """Return this state. The groups' optimizers are live, and on a CPU so are the arrays."""
        progress, groups = self.progress, self.updater.groups

        def on_host(arrays: Mapping[str, Array]) -> Arrays:
            return {name: self.model.backend.download(array) for name, array in arrays.items()}

        kept = dict(self.present_kept())
        latest = self.latest_weights()
        if any(array is not self.model.parameters[name] for name, array in latest.items()):
            kept["latest"] = latest  # Stored, so that loading them needs no optimizer.
        terms = self.runner.objective.terms
        scales = {k: term.scale for k, term in terms.items() if term.scale != term.loss.scale}
        optional: dict[str, object] = {
            "scales": scales,
            "loss_parameters": on_host(self.loss_parameters),
            "first_weights": self.began_from(),
        }
        streaming: Snapshot = {}
        if live := self.live:
            streaming["stream"] = live.stream.state
            window = {"carried": on_host(live.carried), "fed": [*live.fed], "scored": live.scored}
            optional["live"] = window
        return streaming | {
            "trainer": {
                "groups": {name: group.optimizer for name, group in groups.items()},
                "optimizer_count": self.updater.count,
                "progress": attrs.asdict(progress, recurse=False)
                | {"history": list(progress.history)},
                **{key: value for key, value in optional.items() if value},
            },
            "optimizer": {slot: on_host(arrays) for slot, arrays in self.updater.slots().items()},
            "accumulated": on_host(self.accumulated) if progress.pending_steps else {},
            "kept": {label: on_host(weights) for label, weights in kept.items()},
            "carried": on_host(self.carried),
        }

    def latest_weights(self) -> Arrays:
        """Return the model's present weights as the optimizers would have them used."""
        weights = self.updater.weights_for_use()
        return {name: weights[name] for name in self.model.parameters}

    def load(self, sections: Snapshot) -> None:
        """Copy in what `sections` gave for a trainer just like this one. Nothing is checked."""
        saved, xp = sections["trainer"], self.model.backend.xp

        def on_device(arrays: Arrays) -> Arrays:
            return {name: xp.array(array) for name, array in arrays.items()}

        live = None
        if window := saved.get("live"):
            fed = [{name: np.array(a) for name, a in chunk.items()} for chunk in window["fed"]]
            live = Live(self.model.stream(), on_device(window["carried"]), fed, window["scored"])
            live.stream.state = sections["stream"]
        self.live = live
        for name, array in sections["accumulated"].items():
            self.accumulated[name] = array
        for name, array in saved.get("loss_parameters", {}).items():
            self.loss_parameters[name] = array
        for name, term in self.runner.objective.terms.items():
            term.scale = saved.get("scales", {}).get(name, term.loss.scale)
        self.updater.restore(sections["optimizer"], saved["optimizer_count"], saved["groups"])
        self.kept = {k: on_device(each) for k, each in sections["kept"].items() if k != "latest"}
        self.carried = on_device(sections["carried"])
        self.progress = Progress.from_saved(saved["progress"])
        self.first_weights = saved.get("first_weights")
        self.model._tapes = sections.get("tapes", self.model._tapes)
        self.note_weights()


def weights_digest(weights: Mapping[str, Array]) -> str:
    """Return a hash of weights. It is of float32, which hides a library's last bit in float64."""
    return digest(weights.values(), np.float32)
