"""Taking up a saved run, whose settings may differ from the trainer's."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import checked, describe, differences, rebuild, upgrade
from tapeloom.internal import Arrays, Progress, RunState, check_arrays, well_formed
from tapeloom_plugins.training.fitting.comparing import compare_runs


def restore(
    trainer: tl.Trainer, state: RunState, saved: tl.Snapshot, live: tl.Snapshot, allow_changes: bool
) -> None:
    """Do the work of `Trainer.restore`. Nothing changes unless all of `saved` is valid."""
    if "trainer" not in saved:
        raise tl.FileError("This holds a model but no training state. Use load or load_weights.")
    saved, model, present = upgrade(saved), trainer.model, live["trainer"]
    with well_formed():  # A run that another program trained has recorded no environment.
        environment = present["environment"]
        moved = differences(environment | saved["trainer"]["environment"], environment)
        progress = Progress.from_saved(saved["trainer"]["progress"])
    present["progress"]["data"] = trainer.fitting.identity if trainer.fitting else progress.data
    changes = compare_runs(saved, live)
    if trainer.strategy.rank:  # Every rank is given the weights of rank 0.
        changes = attrs.evolve(changes, start=[])
    changes.check(allow_changes=allow_changes)
    if moved:
        message = f"This run will not repeat an unbroken one bit for bit: {'; '.join(moved)}."
        warnings.warn(message, tl.TapeloomWarning, stacklevel=3)
    with model.backend.on_device():
        with well_formed():
            if migrated := saved["trainer"].get("migrated"):
                saved["optimizer"] = _refitted(saved["optimizer"], migrated, state)
            if changes.settings:
                _fit_to_settings(saved, present["settings"], state)
            if changes.start:
                saved["trainer"]["first_weights"] = state.began_from()
            _check(saved, state)
            saved["tapes"] = checked("tapes", saved.get("tapes", 0), tl.NonNegative[int])
            metadata = copy.deepcopy(dict(saved["metadata"]))
        state.first_weights, state.half_done = saved["trainer"].get("first_weights"), True
        for name, array in saved["parameters"].items():
            model.parameters[name] = array
        state.load(saved)
    model.metadata = metadata | model.metadata
    state.restored, state.pending, state.half_done = True, None, False


def _fit_to_settings(saved: tl.Snapshot, settings: Mapping[str, Any], state: RunState) -> None:
    """Let whatever depends on a changed setting start afresh, in place."""
    run, updater = saved["trainer"], state.updater
    before = describe(rebuild(run["settings"]))
    run["progress"] |= {"pending_steps": 0, "pending_weight": 0.0, "totals": []}
    if differences(before["schedule"], settings["schedule"]):
        run["progress"]["schedule"] = {}
    run["scales"] = {
        name: scale
        for name, scale in run.get("scales", {}).items()
        if not differences(before["loss"][name], settings["loss"].get(name))
    }
    own, stored = state.loss_parameters.on_host(), run.get("loss_parameters", {})
    run["loss_parameters"] = own | {
        name: array for name, array in stored.items() if _shapes(own).get(name) == array.shape
    }
    run["groups"] = {}
    slots = [
        {k: _shapes(a) for k, a in each.items()} for each in (saved["optimizer"], updater.state)
    ]
    if _kinds(before) != _kinds(settings) or slots[0] != slots[1]:
        saved["optimizer"], run["optimizer_count"] = updater.fresh_state(), 0


def _check(saved: tl.Snapshot, state: RunState) -> None:
    """Raise an error unless `RunState.load` can take all of it, and put it in the form for that."""
    run, updater = saved["trainer"], state.updater
    checked("first_weights", run.get("first_weights"), str | None)
    checked("optimizer_count", run["optimizer_count"], tl.NonNegative[int])
    for weights in (saved["parameters"], *saved["kept"].values()):
        check_arrays("weights", weights, _shapes(state.model.parameters))
    run["groups"] = {
        name: checked("A group", rebuild(run["groups"][name]), type(group.optimizer))
        for name, group in (updater.groups if run["groups"] else {}).items()
    }
    for slot, arrays in updater.state.items():
        check_arrays(slot, saved["optimizer"][slot], _shapes(arrays))
    check_arrays("losses", run.get("loss_parameters", {}), _shapes(state.loss_parameters))
    for scale in run.get("scales", {}).values():
        checked("A scale", scale, tl.NonNegative[float])
    if run["progress"].get("pending_steps"):
        check_arrays("gradients", saved["accumulated"], _shapes(state.accumulated))
    else:
        saved["accumulated"] = {}
    saved["carried"] = {k: np.array(a, state.model.dtype) for k, a in saved["carried"].items()}


def _refitted(
    slots: Mapping[str, Arrays], migrated: list[str], state: RunState
) -> dict[str, Arrays]:
    """Return saved slots, with fresh ones where a layer's migrator left one that cannot fit."""
    fitted = {
        slot: {k: a for k, a in arrays.items() if k not in migrated}
        for slot, arrays in slots.items()
    }
    for slot, arrays in state.updater.fresh_state().items():
        for name in sorted(arrays.keys() & migrated):
            stored = slots.get(slot, {}).get(name)
            if stored is None or stored.shape != arrays[name].shape:
                message = f"{name} was migrated, so its optimizer slot {slot!r} starts afresh."
                warnings.warn(message, tl.TapeloomWarning, stacklevel=4)
                stored = arrays[name]
            fitted.setdefault(slot, {})[name] = stored
    return {slot: arrays for slot, arrays in fitted.items() if arrays}


def _shapes(arrays: Mapping[str, tl.Array]) -> dict[str, tl.Shape]:
    return {name: array.shape for name, array in arrays.items()}


def _kinds(settings: Mapping[str, Any]) -> list[object]:
    """Name the optimizers in a trainer's settings, with those that are wrapped or a group's own."""

    def names(values: Mapping[str, object]) -> list[object]:
        return [
            (saved["name"], names(saved["settings"]))
            for saved in values.values()
            if isinstance(saved, Mapping) and saved.get("kind") == "optimizers"
        ]

    groups = settings["plan"]["groups"].values()
    owned = [names(group) or group["optimizer"] for group in groups if "optimizer" in group]
    return names(settings) + owned
