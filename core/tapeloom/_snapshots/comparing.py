"""Telling whether two snapshots belong to the same run, and if not, how they differ."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._execution.batches import digest
from tapeloom._graph.call import Array
from tapeloom._plugins.component import describe, rebuild
from tapeloom._snapshots.sections import Snapshot
from tapeloom._snapshots.snapshot import describe_graph, rebuild_graph
from tapeloom._snapshots.upgrade import well_formed

_MOST_LISTED = 8
_ELEMENTS_AT_ONCE = 2**16


@attrs.frozen
class RunChanges:
    """How one run differs from another, in sentences such as `optimizer.lr was 0.1 and is now 1`.

    Attributes:
        graph: In the layers, their wiring or the dtype. A run cannot carry on across these.
        settings: In the seed, the precision or the trainer's settings.
        data: In the training or validation data.
        start: In the weights that the run began from.
    """

    graph: list[str]
    settings: list[str]
    data: list[str]
    start: list[str] = attrs.Factory(list)

    def check(self, *, allow_changes: bool = False) -> None:
        """Raise `UsageError` unless the one run may carry on from the other."""
        if self.graph:
            raise _refusal(self.graph, "take its weights with tapeloom.load_weights(partial=True)")
        if (changes := self.settings + self.data + self.start) and not allow_changes:
            raise _refusal(changes, "pass allow_changes=True (--allow-changes)")


def _refusal(changes: list[str], remedy: str) -> UsageError:
    more = f"; and {len(changes) - _MOST_LISTED} more" if len(changes) > _MOST_LISTED else ""
    return UsageError(
        f"This is not the run that was saved: {'; '.join(changes[:_MOST_LISTED])}{more}. "
        f"To carry on from it all the same, {remedy}. To start afresh, use another run folder."
    )


def compare_runs(saved: Snapshot, live: Snapshot) -> RunChanges:
    """Compare an upgraded snapshot of a trainer with a fresh one. Progress is not compared."""
    with well_formed():
        # Rebuilding fills in settings that were added, with defaults, since the save.
        graph = describe_graph(rebuild_graph(saved["graph"])) | {"dtype": saved["dtype"]}
        settings = describe(rebuild(saved["trainer"]["settings"])) | _model_settings(saved)
        data = saved["trainer"]["progress"].get("data")
    live_graph = live["graph"] | {"dtype": live["dtype"]}
    # Parameters' shapes follow from the layers' settings, and would only bury the cause.
    causes = differences(graph | {"parameters": {}}, live_graph | {"parameters": {}}, "graph")
    structure = causes or differences(graph, live_graph, "graph")
    return RunChanges(
        structure,
        differences(settings, live["trainer"]["settings"] | _model_settings(live)),
        [] if data is None else differences(data, live["trainer"]["progress"]["data"], "data"),
        []
        if structure or _may_carry_on(saved, live)
        else ["the model's first weights are other ones"],
    )


def _model_settings(snapshot: Snapshot) -> dict[str, Any]:
    return {"seed": snapshot["seed"], "precision": snapshot.get("precision", "float32")}


def _may_carry_on(saved: Snapshot, live: Snapshot) -> bool:
    """Whether the live run began from the saved one's first weights, or from its present ones."""
    began = [snapshot["trainer"].get("first_weights") for snapshot in (saved, live)]
    if None in began or began[0] == began[1]:
        return True
    with well_formed():
        order = live["parameters"]
        sets = [saved["parameters"], *saved["kept"].values(), *saved["trainer"].get("others", ())]
        return any(weights_digest({k: weights[k] for k in order}) == began[1] for weights in sets)


def weights_digest(weights: Mapping[str, Array]) -> str:
    """Return a hash of weights. It is of float32, which hides a library's last bit in float64."""
    return digest(weights.values(), np.float32)


def differences(saved: Any, given: Any, path: str = "") -> list[str]:
    """Name each place where two pieces of plain data or arrays differ. A NaN equals itself."""
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        if "provider" in saved and saved.get("name") != given.get("name"):
            return differences(saved.get("name"), given.get("name"), path)  # Another component.
        found = []
        for key in {**saved, **given}:
            if key == "whole_hash" and not (key in saved and key in given):
                continue  # Vast memory maps, and runs of release 0.1.0, have only a sample's hash.
            inner = path if key in ("layer", "settings") else f"{path}.{key}".lstrip(".")
            found += differences(saved.get(key), given.get(key), inner)
        return found
    if isinstance(saved, list | tuple) and isinstance(given, list | tuple):
        if all(isinstance(item, Mapping) and "name" in item for item in (*saved, *given)):
            by_name = [{str(item["name"]): item for item in items} for items in (saved, given)]
            if (len(by_name[0]), len(by_name[1])) == (len(saved), len(given)):
                return differences(by_name[0], by_name[1], path)
        same = len(saved) == len(given) and not any(map(differences, saved, given))
    elif isinstance(saved, np.ndarray) or isinstance(given, np.ndarray):
        same = _same_bits(np.asarray(saved), np.asarray(given))
    else:
        same = saved == given or (saved != saved and given != given)
    return [] if same else [f"{path} was {_brief(saved)} and is now {_brief(given)}"]


def _same_bits(left: Any, right: Any) -> bool:
    """Compare two arrays a slice at a time, so that it takes little memory."""
    parts = (slice(at, at + _ELEMENTS_AT_ONCE) for at in range(0, left.size, _ELEMENTS_AT_ONCE))
    alike = (left.shape, left.dtype) == (right.shape, right.dtype)
    left, right = left.reshape(-1), right.reshape(-1)
    return alike and all(left[part].tobytes() == right[part].tobytes() for part in parts)


def _brief(value: Any) -> str:
    return (
        "absent" if value is None else "present" if isinstance(value, Mapping) else f"{value!r:.80}"
    )
