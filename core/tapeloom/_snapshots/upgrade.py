"""Bringing a stored snapshot up to today's versions."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import attrs
import numpy as np

from tapeloom._base.errors import FileError, UsageError
from tapeloom._graph.graph import Use
from tapeloom._plugins.component import saved_class
from tapeloom._plugins.migration import migrate, upgrade_component
from tapeloom._snapshots.sections import SNAPSHOT_VERSION, Snapshot


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Report content of the wrong form as a fault of the file."""
    try:
        yield
    except UsageError as error:
        raise FileError(f"The saved content is not valid: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise FileError(f"The saved content is not valid: {error!r:.300}.") from error
    except MemoryError as error:
        raise FileError("The saved content asks for more memory than there is.") from error


def upgrade(snapshot: Snapshot) -> Snapshot:
    """Return a snapshot with its layout, layers and optimizer at today's versions."""
    snapshot = upgrade_model(snapshot)
    if "trainer" in snapshot:
        with well_formed():
            _upgrade_optimizer(snapshot, snapshot["trainer"]["settings"])
    return snapshot


def upgrade_model(snapshot: Snapshot) -> Snapshot:
    """Upgrade all but the optimizer, whose plugin a model that only predicts can do without."""
    with well_formed():
        copied = _copy_containers(snapshot)
        snapshot = cast(Snapshot, migrate("snapshot", copied, copied["version"], SNAPSHOT_VERSION))
        snapshot["version"] = SNAPSHOT_VERSION
        stored: dict[int, dict[str, Any]] = {}
        for node in snapshot.get("graph", {}).get("nodes", []):
            cls = saved_class(node["layer"])
            if node["layer"]["version"] != cls.schema_version:
                _upgrade_node(snapshot, node, cls, stored)
    return snapshot


def _copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if isinstance(value, list) else value


def _upgrade_optimizer(snapshot: Snapshot, settings: dict[str, Any]) -> None:
    """Migrate the optimizer, its state, and the settings that a plan's groups put in its place."""
    saved = settings["optimizer"]
    cls = saved_class(saved)
    if saved["version"] == cls.schema_version:
        return
    state = snapshot["optimizer"]
    base, snapshot["optimizer"] = upgrade_component(cls, saved, state, "optimizer")
    groups = settings["plan"]["groups"]
    for name, group in groups.items():
        own = {key: value for key, value in group.items() if key != "parameters"}
        merged = saved | {"settings": saved["settings"] | own}
        migrated = upgrade_component(cls, merged, state, "optimizer")[0]
        groups[name] = {k: v for k, v in migrated.items() if k in own or v != base.get(k)}
        groups[name]["parameters"] = group["parameters"]
    for each in (saved, *snapshot["trainer"]["groups"].values()):
        each["settings"] = upgrade_component(cls, each, state, "optimizer")[0]
        each["version"] = cls.schema_version


def _upgrade_node(
    snapshot: Snapshot, node: dict[str, Any], cls: Any, stored: dict[int, Any]
) -> None:
    """Run a layer's migrators over its weights and over every table that is shaped like them.

    `stored` keeps each table as it was saved, so that a shared parameter is not migrated twice.
    """
    tables = [("weights", snapshot["parameters"])]
    tables += [("weights", table) for table in snapshot.get("kept", {}).values()]
    tables += [("optimizer", table) for table in snapshot.get("optimizer", {}).values()]
    tables += [("gradients", snapshot.get("accumulated", {}))]
    originals = [stored.setdefault(index, dict(table)) for index, (_, table) in enumerate(tables)]
    saved, declared = node["layer"], snapshot["graph"]["parameters"]
    flags = stored.setdefault(-1, dict(declared))
    before = {role: use for role, use in node["parameters"].items() if use["name"] in originals[0]}
    weights = {role: _as_used(originals[0][use["name"]], use) for role, use in before.items()}
    settings, migrated = upgrade_component(cls, saved, weights)
    sources = _sources(weights, migrated)
    after = {}
    for role in migrated:
        use = before.get(sources.get(role, ""), attrs.asdict(Use(f"{node['name']}.{role}")))
        stem = use["name"].removesuffix(f".{sources.get(role)}")
        after[role] = use if stem == use["name"] else use | {"name": f"{stem}.{role}"}

    for (holds, table), original in zip(tables, originals, strict=True):
        held = {role for role, use in before.items() if use["name"] in original}
        if held or table is snapshot["parameters"]:
            # Zeros stand in for frozen roles, so that a step always sees the whole layer.
            arrays = {role: np.zeros_like(array) for role, array in weights.items()}
            for role in held:
                arrays[role] = _as_used(original[before[role]["name"]], before[role])
                table.pop(before[role]["name"], None)
            for role, array in upgrade_component(cls, saved, arrays, holds)[1].items():
                if role not in sources or sources[role] in held:
                    table[after[role]["name"]] = _as_used(array, after[role])
    for role, use in after.items():
        fresh = {"trainable": True, "statistic": False}
        entry = flags[before[sources[role]]["name"]] if role in sources else fresh
        declared[use["name"]] = entry | {"shape": list(snapshot["parameters"][use["name"]].shape)}
    # A renamed parameter keeps its place, because the order decides how sums over all are rounded.
    renamed = {before[old]["name"]: after[role]["name"] for role, old in sources.items()}
    order = [name if name in snapshot["parameters"] else renamed.get(name) for name in declared]
    snapshot["graph"]["parameters"] = {name: declared[name] for name in order if name is not None}
    computed = {role: use for role, use in node["parameters"].items() if role not in before}
    node["parameters"] = computed | after
    saved["settings"], saved["version"] = settings, cls.schema_version


def _as_used(array: Any, use: dict[str, Any]) -> Any:
    return array.T if use["transposed"] else array


def _sources(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    """Return the old role behind each migrated one, so that a renamed role keeps its ties."""
    sources = {role: role for role in after if role in before}
    gone = [role for role in before if role not in after]
    new = [role for role in after if role not in before]
    for role in new:
        alike = [old for old in gone if np.array_equal(before[old], after[role])]
        for old in (gone if len(gone) == len(new) == 1 else alike)[:1]:
            sources[role] = old
            gone.remove(old)
    return sources
