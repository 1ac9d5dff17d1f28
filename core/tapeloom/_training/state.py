"""The state of a run: everything besides the model's weights that one step leaves to the next."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from tapeloom._base.errors import TapeloomWarning
from tapeloom._base.settings import NonNegative, checked
from tapeloom._execution.batches import Source
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
from tapeloom._model.model import Model
from tapeloom._plugins.component import describe, rebuild
from tapeloom._snapshots.comparing import RunChanges, differences, weights_digest
from tapeloom._snapshots.sections import Arrays, Snapshot
from tapeloom._snapshots.snapshot import check_arrays, model_snapshot
from tapeloom._snapshots.upgrade import well_formed
from tapeloom._training.cursor import Cursor
from tapeloom._training.objective import Term
from tapeloom._training.progress import Aftermath, Progress
from tapeloom._training.updater import Updater

_PLAIN_FIELDS = ("progress", "first_weights", "restored", "half_done", "aftermath", "interrupted")


@attrs.define(eq=False)
class RunState:
    """A run's state, with the ways to save it, take it up again and move it to other data.

    Attributes:
        model: The model that the run trains.
        updater: The optimizer's groups and state.
        loss_parameters: The parameters of the losses.
        terms: The losses, with their scales as they stand.
        accumulated: The combined gradient of the steps since the last update.
        progress: Counters and the history.
        kept: Sets of weights beside the live ones, by label.
        carried: Recurrent state between batches.
        first_weights: A hash of the weights before the first step, once that has been taken.
        restored: Whether it came from a snapshot and has not been given data since.
        stop_requested: Whether `fit` should end before its next step. This is not saved.
        half_done: Whether an interrupt came while the state was being changed.
        aftermath: What `fit` has yet to do about the latest step or epoch.
        interrupted: Whether the latest `fit` ended in an interrupt.
        cursor: The rest of the epoch in which the latest `fit` stopped. This is not saved.
        last_source: The latest source that has no identity. Nor is this.
    """

    model: Model
    updater: Updater
    loss_parameters: NamedArrays
    terms: Mapping[str, Term]
    accumulated: NamedArrays
    progress: Progress = attrs.Factory(Progress)
    kept: dict[str, Arrays] = attrs.Factory(dict)
    carried: Arrays = attrs.Factory(dict)
    first_weights: str | None = None
    restored: bool = False
    stop_requested: bool = False
    half_done: bool = False
    aftermath: Aftermath | None = None
    interrupted: bool = False
    cursor: Cursor | None = None
    last_source: Source | None = None
    _stepped: Array | None = None  # The weights as the last step left them, while one is averaged.

    def began_from(self) -> str | None:
        """Return the hash of the first weights, or None if an older release began the run."""
        if self.progress.steps or self.half_done:
            return self.first_weights
        present = weights_digest(self.model.parameters.on_host())
        # A model that an interrupted `fit` left is still that run's, whichever trainer has it.
        return self.model._left_by_runs.get(present, present)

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
        if before is None or average is None or (live.flat == before).all():
            return self.kept
        replaced = {}
        with np.errstate(invalid="ignore"):  # A constant may be infinite.
            for name, array in live.items():
                old = before[live.ranges[name]].reshape(array.shape)
                is_near = 2 * abs(array - old).sum() <= abs(average[name] - old).sum()
                if not is_near and (array != old).any():
                    replaced[name] = array.copy()
        trained = (name for group in self.updater.groups.values() for name in group.parameters)
        if all(name in replaced or name not in live for name in trained):
            return {label: weights for label, weights in self.kept.items() if label != "average"}
        return self.kept | {"average": average | replaced}

    def note_departure(self) -> None:
        """Let the model remember that its weights, which may be unsaved, belong to this run."""
        if (first := self.began_from()) is not None:
            self.model._left_by_runs = {weights_digest(self.model.parameters.on_host()): first}

    def snapshot(self) -> Snapshot:
        """Return the model and this state. On a CPU the arrays are the live ones, not copies."""
        progress, groups = self.progress, self.updater.groups

        def on_host(arrays: Mapping[str, Array]) -> Arrays:
            return {name: self.model.backend.download(array) for name, array in arrays.items()}

        kept = dict(self.present_kept())
        latest = self.latest_weights()
        if any(array is not self.model.parameters[name] for name, array in latest.items()):
            kept["latest"] = latest  # Stored, so that loading them needs no optimizer.
        scales = {k: term.scale for k, term in self.terms.items() if term.scale != term.loss.scale}
        optional = {
            "scales": scales,
            "loss_parameters": on_host(self.loss_parameters),
            "first_weights": self.began_from(),
        }
        return model_snapshot(self.model) | {
            "trainer": {
                "groups": {name: describe(group.optimizer) for name, group in groups.items()},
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

    def restore(self, snapshot: Snapshot, settings: Mapping[str, Any], changes: RunChanges) -> None:
        """Take up a snapshot of the same graph. Nothing changes unless all of it is valid.

        Args:
            snapshot: At today's version.
            settings: The trainer's present settings, as plain data.
            changes: How this run differs. What depends on a changed setting starts afresh.
        """
        model, updater, changed = self.model, self.updater, bool(changes.settings)
        with well_formed():
            saved = snapshot["trainer"]
            first = checked("first_weights", saved.get("first_weights"), str | None)
            progress = Progress.from_saved(saved["progress"])
            count = checked("optimizer_count", saved["optimizer_count"], NonNegative[int])
            shapes = {name: array.shape for name, array in model.parameters.items()}
            for weights in (snapshot["parameters"], *snapshot["kept"].values()):
                check_arrays("weights", weights, shapes)
            slots, optimizers = snapshot["optimizer"], {}
            if saved.get("migrated"):
                slots = self._refitted(slots, saved["migrated"])
            scales, of_losses = saved.get("scales", {}), saved.get("loss_parameters", {})
            if changed:
                before = describe(rebuild(saved["settings"]))
                progress.pending_steps, progress.pending_weight, progress.totals = 0, 0.0, []
                if differences(before["schedule"], settings["schedule"]):
                    progress.schedule = {}
                scales = {
                    k: scale
                    for k, scale in scales.items()
                    if not differences(before["loss"][k], settings["loss"].get(k))
                }
                of_losses = _carried_over(of_losses, self.loss_parameters.on_host())
                if _kinds(before) != _kinds(settings) or _shapes(slots) != _shapes(updater.state):
                    slots, count = updater.fresh_state(), 0
            else:
                for name, group in updater.groups.items():
                    stored = rebuild(saved["groups"][name])
                    optimizers[name] = checked("A group", stored, type(group.optimizer))
            for slot, arrays in updater.state.items():
                check_arrays(slot, slots[slot], {name: a.shape for name, a in arrays.items()})
            check_arrays("losses", of_losses, {k: a.shape for k, a in self.loss_parameters.items()})
            scales = {k: checked("A scale", v, NonNegative[float]) for k, v in scales.items()}
            tapes = checked("tapes", snapshot.get("tapes", 0), NonNegative[int])
            accumulated = snapshot["accumulated"] if progress.pending_steps else {}
            if progress.pending_steps:
                check_arrays(
                    "gradients", accumulated, {k: a.shape for k, a in self.accumulated.items()}
                )
            carried = {k: np.array(array, model.dtype) for k, array in snapshot["carried"].items()}
            metadata = copy.deepcopy(dict(snapshot["metadata"]))

        def on_device(arrays: Arrays) -> Arrays:
            return {name: model.backend.xp.array(array) for name, array in arrays.items()}

        self.first_weights = self.began_from() if changes.start else first
        self.half_done = True
        for name, array in snapshot["parameters"].items():
            model.parameters[name] = array
        for name, array in accumulated.items():
            self.accumulated[name] = array
        for name, array in of_losses.items():
            self.loss_parameters[name] = array
        for name, term in self.terms.items():
            term.scale = scales.get(name, term.loss.scale)
        updater.restore(slots, count, optimizers)
        self.kept = {label: on_device(weights) for label, weights in snapshot["kept"].items()}
        if updater.has_other_weights or changed:
            self.kept.pop("latest", None)
        self.carried, self.progress, self.restored = on_device(carried), progress, True
        model.metadata, model._tapes = metadata | model.metadata, tapes
        self.note_weights()
        self.aftermath, self.half_done = None, False

    def copied(self) -> dict[str, Any]:
        """Return all but the model, as arrays on the host. It needs no plugin to be registered."""

        def on_host(tables: Mapping[str, Mapping[str, Array]]) -> dict[str, Arrays]:
            download = self.model.backend.download
            return {key: {k: download(a) for k, a in each.items()} for key, each in tables.items()}

        arrays = {
            name: getattr(self, name) for name in ("loss_parameters", "accumulated", "carried")
        }
        return {
            "plain": {name: getattr(self, name) for name in _PLAIN_FIELDS},
            "arrays": on_host(arrays),
            "kept": on_host(self.present_kept()),
            "slots": on_host(self.updater.slots()),
            "count": self.updater.count,
            "optimizers": {name: group.optimizer for name, group in self.updater.groups.items()},
            "scales": {name: term.scale for name, term in self.terms.items()},
        }

    def take_over(self, state: Mapping[str, Any]) -> None:
        """Become the state that `copied` gave, which is that of a trainer just like this one."""
        xp, arrays = self.model.backend.xp, state["arrays"]
        for name, value in copy.deepcopy(state["plain"]).items():
            setattr(self, name, value)
        for name in ("loss_parameters", "accumulated"):
            for key, array in arrays[name].items():
                getattr(self, name)[key] = array
        self.carried = {name: xp.array(array) for name, array in arrays["carried"].items()}
        self.kept = {
            k: {n: xp.array(a) for n, a in each.items()} for k, each in state["kept"].items()
        }
        self.updater.restore(state["slots"], state["count"], state["optimizers"])
        for name, scale in state["scales"].items():
            self.terms[name].scale = scale
        self.note_weights()

    def _refitted(self, slots: Mapping[str, Arrays], migrated: list[str]) -> dict[str, Arrays]:
        """Return saved slots, with fresh ones where a layer's migrator left one that cannot fit."""
        fitted = {
            slot: {k: a for k, a in arrays.items() if k not in migrated}
            for slot, arrays in slots.items()
        }
        for slot, arrays in self.updater.fresh_state().items():
            for name in sorted(arrays.keys() & migrated):
                stored = slots.get(slot, {}).get(name)
                if stored is None or stored.shape != arrays[name].shape:
                    message = f"{name} was migrated, so its optimizer slot {slot!r} starts afresh."
                    warnings.warn(message, TapeloomWarning, stacklevel=4)
                    stored = arrays[name]
                fitted.setdefault(slot, {})[name] = stored
        return {slot: arrays for slot, arrays in fitted.items() if arrays}

    def adopt_data(self, identity: dict[str, Any], *, resuming: bool, allow_changes: bool) -> bool:
        """Note the data that `fit` was given, and return whether its training part is new.

        A saved run takes other data only if allowed to.
        New training data starts the epoch afresh. New validation data makes the old scores
        meaningless, so the callbacks, the schedule and the kept weights start afresh.
        """
        progress, before = self.progress, self.progress.data
        is_new = bool(
            differences(before["training"], identity["training"]) if before else progress.steps
        )
        if before is not None and (changes := differences(before, identity, "data")):
            if resuming or self.restored:
                RunChanges([], [], changes).check(allow_changes=allow_changes)
            if is_new:
                progress.position, progress.totals, self.carried = 0, [], {}
                self.aftermath = self.cursor = None
            validation = identity["validation"]
            if validation is None or differences(before["validation"], validation):
                progress.callbacks, progress.schedule, self.kept = {}, {}, {}
        progress.data, self.restored = identity, False
        return is_new


def _shapes(slots: Mapping[str, Arrays]) -> dict[tuple[str, str], tuple[int, ...]]:
    return {(slot, name): a.shape for slot, arrays in slots.items() for name, a in arrays.items()}


def _kinds(settings: Mapping[str, Any]) -> list[object]:
    """Name the optimizers in a trainer's settings, with those that are wrapped or a group's own."""

    def names(values: Mapping[str, Any]) -> list[object]:
        return [
            (saved["name"], names(saved["settings"]))
            for saved in values.values()
            if isinstance(saved, Mapping) and saved.get("kind") == "optimizers"
        ]

    groups = settings["plan"]["groups"].values()
    owned = [names(group) or group["optimizer"] for group in groups if "optimizer" in group]
    return names(settings) + owned


def _carried_over(saved: Arrays, present: Arrays) -> Arrays:
    """Return the present arrays, or in their place the saved ones of the same name and shape."""
    return present | {
        k: a for k, a in saved.items() if k in present and a.shape == present[k].shape
    }
