"""Saving a trainer's state, and taking it up again only if it belongs to the same run."""

import copy
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from tapeloom._base.errors import FileError, TapeloomWarning, UsageError
from tapeloom._base.settings import NonNegative, checked
from tapeloom._contracts.optimizer import Optimizer
from tapeloom._plugins.component import describe, rebuild
from tapeloom._snapshots.snapshot import check_arrays, describe_graph, model_snapshot, rebuild_graph
from tapeloom._snapshots.upgrade import Snapshot, upgrade, well_formed
from tapeloom._training.progress import Progress

if TYPE_CHECKING:
    from tapeloom._training.trainer import Trainer


def trainer_snapshot(trainer: "Trainer") -> Snapshot:
    """Return everything that the next step depends on."""
    download, progress, fit = trainer.model.backend.download, trainer.progress, trainer.fitting
    counters = attrs.asdict(progress, recurse=False)
    counters["history"] = list(progress.history)
    if fit is not None and fit.running:
        counters["callbacks"] = progress.callbacks | fit.callback_states()

    def on_host(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        return {key: {k: download(a) for k, a in table.items()} for key, table in tables.items()}

    return model_snapshot(trainer.model) | {
        "trainer": {
            "settings": _settings(trainer),
            "groups": {name: describe(group.optimizer) for name, group in trainer.groups.items()},
            "optimizer_count": trainer._updater.count,
            "progress": counters,
            "environment": _environment(trainer),
        },
        "optimizer": on_host(trainer._updater.state),
        "accumulated": trainer._accumulated.on_host() if progress.pending_steps else {},
        "kept": on_host(trainer.kept),
        "carried": {name: download(array) for name, array in trainer.carried.items()},
    }


def _settings(trainer: "Trainer") -> dict[str, Any]:
    objective = trainer._objective
    settings = {
        "loss": objective.losses,
        "optimizer": trainer.optimizer,
        "plan": attrs.asdict(trainer.plan, recurse=False),
        "schedule": trainer.schedule,
        "metrics": {
            output: list(metrics.values()) for output, metrics in objective.metrics.items()
        },
        "clip_norm": trainer.clip_norm,
        "accumulate": trainer.accumulate,
    }
    return describe(settings)  # type: ignore[no-any-return]


def _environment(trainer: "Trainer") -> dict[str, Any]:
    """What, besides the run itself, decides how its sums are rounded."""
    backend = trainer.model.backend
    return {
        "processor": backend.processor(),
        "backend": backend.name,
        "threads": backend.threads,
        "ranks": trainer.strategy.size,
    }


def differences(saved: Any, given: Any, path: str = "") -> list[str]:
    """Name each place where two pieces of plain data differ."""
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        if "provider" in saved and saved.get("name") != given.get("name"):
            return differences(saved.get("name"), given.get("name"), path)
        inner = {
            key: path if key in ("layer", "settings") else f"{path}.{key}".lstrip(".")
            for key in {**saved, **given}
        }
        return [
            found
            for k, at in inner.items()
            for found in differences(saved.get(k), given.get(k), at)
        ]
    if isinstance(saved, list | tuple) and isinstance(given, list | tuple):
        if all(isinstance(item, Mapping) and "name" in item for item in (*saved, *given)):
            by_name = [{str(item["name"]): item for item in items} for items in (saved, given)]
            if (len(by_name[0]), len(by_name[1])) == (len(saved), len(given)):
                return differences(by_name[0], by_name[1], path)
        same = len(saved) == len(given) and not any(map(differences, saved, given))
    elif isinstance(saved, np.ndarray) or isinstance(given, np.ndarray):
        same = (
            np.shape(saved) == np.shape(given)
            and np.asarray(saved).tobytes() == np.asarray(given).tobytes()
        )
    else:
        same = saved == given or (saved != saved and given != given)
    was, now = (
        "absent" if v is None else "present" if isinstance(v, Mapping) else f"{v!r:.80}"
        for v in (saved, given)
    )
    return [] if same else [f"{path} was {was} and is now {now}"]


def refuse(
    found: list[str], remedy: str = "pass allow_changes=True (--allow-changes)"
) -> UsageError:
    """Return the error for a run that is not the saved one."""
    listed = "; ".join(found[:8]) + (f"; and {len(found) - 8} more" if len(found) > 8 else "")
    return UsageError(
        f"This is not the run that was saved: {listed}. To carry on from it all the same, "
        f"{remedy}. To start afresh, use another run folder."
    )


def restore(trainer: "Trainer", snapshot: Snapshot, allow_changes: bool) -> None:
    """Check everything first, and only then change the trainer."""
    if "trainer" not in snapshot:
        raise FileError("This holds a model but no training state. Use load or load_weights.")
    snapshot, model, updater = upgrade(snapshot), trainer.model, trainer._updater
    with well_formed():
        saved = snapshot["trainer"]
        # Rebuilding fills in settings that were added, with defaults, since the save.
        graph = describe_graph(rebuild_graph(snapshot["graph"])) | {"dtype": snapshot["dtype"]}
        settings = describe(rebuild(saved["settings"])) | {"seed": snapshot["seed"]}
        groups = {k: checked("A group", rebuild(g), Optimizer) for k, g in saved["groups"].items()}
        progress = _progress(saved["progress"])
        count = checked("optimizer_count", saved["optimizer_count"], NonNegative[int])
        # A run that another program trained has recorded none.
        present = _environment(trainer)
        environment = differences(present | saved["environment"], present)
        metadata = copy.deepcopy(dict(snapshot["metadata"]))
    own = describe_graph(model.graph) | {"dtype": model.dtype.name}
    # Parameters' shapes follow from the layers' settings, and would only bury the cause.
    causes = differences(graph | {"parameters": {}}, own | {"parameters": {}}, "graph")
    if found := causes or differences(graph, own, "graph"):
        raise refuse(found, "take its weights with tapeloom.load_weights(partial=True)")
    changed = differences(settings, _settings(trainer) | {"seed": model.seed})
    if trainer.fitting is not None and progress.data is not None:
        found = differences(progress.data, trainer.fitting.identity(), "data")
    if (changed or found) and not allow_changes:
        raise refuse(changed + found)

    with well_formed():
        shapes = {name: array.shape for name, array in model.parameters.items()}
        for table in (snapshot["parameters"], *snapshot["kept"].values()):
            check_arrays("weights", table, shapes)
        slots = {slot: set(table) for slot, table in snapshot["optimizer"].items()}
        # With another optimizer or other parameters, moments and count start afresh together.
        keep_state = not changed or (
            settings["optimizer"]["name"] == describe(trainer.optimizer)["name"]
            and slots == {slot: set(table) for slot, table in updater.state.items()}
        )
        state = snapshot["optimizer"] if keep_state else _fresh_state(trainer)
        for slot, table in updater.state.items():
            check_arrays(slot, state[slot], {name: array.shape for name, array in table.items()})
        if changed:
            progress.pending_steps, progress.pending_weight, progress.totals = 0, 0.0, []
            if differences(settings["schedule"], describe(trainer.schedule)):
                progress.schedule = {}
        else:
            kind = type(trainer.optimizer)
            groups = {name: checked("A group", groups[name], kind) for name in trainer.groups}
        if progress.pending_steps:
            check_arrays(
                "gradients", snapshot["accumulated"], {k: shapes[k] for k in trainer._accumulated}
            )
        carried = {
            name: np.array(array, model.dtype) for name, array in snapshot["carried"].items()
        }
    if environment:
        message = f"This run will not repeat an unbroken one bit for bit: {'; '.join(environment)}."
        warnings.warn(message, TapeloomWarning, stacklevel=3)

    xp = model.backend.xp
    for name, array in snapshot["parameters"].items():
        model.parameters[name] = array
    for slot, table in updater.state.items():
        for name, view in table.items():
            model.backend.upload(view, state[slot][name])
    updater.count = count if keep_state else 0
    for name in trainer._accumulated if progress.pending_steps else ():
        trainer._accumulated[name] = snapshot["accumulated"][name]
    for name, group in trainer.groups.items() if not changed else ():
        group.optimizer = groups[name]
    trainer.kept = {
        key: {k: xp.array(a) for k, a in table.items()} for key, table in snapshot["kept"].items()
    }
    trainer.carried = {name: xp.array(array) for name, array in carried.items()}
    trainer.progress, trainer._restored = progress, True
    model.metadata = metadata | model.metadata


def _fresh_state(trainer: "Trainer") -> dict[str, dict[str, Any]]:
    """Return the optimizer's state as it is before the first update."""
    model = trainer.model
    state: dict[str, dict[str, Any]] = {}
    for group in trainer.groups.values():
        for name in group.parameters:
            started = group.optimizer.start(model.backend.xp, model.parameters[name])
            for slot, array in started.items():
                state.setdefault(slot, {})[name] = model.backend.download(array)
    return state


def _progress(saved: Mapping[str, Any]) -> Progress:
    progress = Progress(**copy.deepcopy(dict(saved)))
    for name in ("steps", "updates", "epochs", "position", "pending_steps"):
        checked(name, getattr(progress, name), NonNegative[int])
    checked("totals", [progress.pending_weight, *progress.totals], tuple[float, ...])
    progress.totals = list(progress.totals)
    if progress.data is not None:
        progress.data = {"training": None, "validation": None} | progress.data
    progress.schedule, progress.callbacks = dict(progress.schedule), dict(progress.callbacks)
    return progress
