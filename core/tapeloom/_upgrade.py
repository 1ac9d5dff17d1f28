"""Bringing a stored snapshot up to today's versions."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import attrs
import numpy as np

from tapeloom._component import saved_class
from tapeloom._errors import FileError, UsageError
from tapeloom._graph import Use
from tapeloom._migration import migrate, upgrade_component

Snapshot: TypeAlias = dict[str, Any]
SNAPSHOT_VERSION = 1


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Report content of the wrong form as a fault of the file."""
    try:
        yield
    except UsageError as error:
        raise FileError(f"The saved content is not valid: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise FileError(f"The saved content is not valid: {error!r}.") from error


def upgrade(snapshot: Snapshot) -> Snapshot:
    """Return a snapshot with its layout, layers and optimizer at today's versions."""
    with well_formed():
        snapshot = migrate(
            "snapshot", _copy_containers(snapshot), snapshot["version"], SNAPSHOT_VERSION
        )
        snapshot["version"] = SNAPSHOT_VERSION
        stored: dict[int, dict[str, Any]] = {}
        for node in snapshot.get("graph", {}).get("nodes", []):
            cls = saved_class(node["layer"])
            if node["layer"]["version"] != cls.schema_version:
                _upgrade_node(snapshot, node, cls, stored)
        if "trainer" in snapshot:
            saved = snapshot["trainer"]["settings"]["optimizer"]
            cls = saved_class(saved)
            saved["settings"], snapshot["optimizer"] = upgrade_component(
                cls, saved, snapshot["optimizer"], "optimizer"
            )
            saved["version"] = cls.schema_version
    return snapshot


def _copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if isinstance(value, list) else value


def _upgrade_node(
    snapshot: Snapshot, node: dict[str, Any], cls: Any, stored: dict[int, Any]
) -> None:
    """Run a layer's migrators over its weights and over every table that is shaped like them.

    `stored` keeps each table as it was saved, so that a shared parameter is not migrated twice.
    """
    declared, uses, saved = snapshot["graph"]["parameters"], node["parameters"], node["layer"]
    names = {role: use["name"] for role, use in uses.items()}
    tables = [("weights", snapshot["parameters"])]
    tables += [("weights", table) for table in snapshot.get("kept", {}).values()]
    tables += [("optimizer", table) for table in snapshot.get("optimizer", {}).values()]
    tables += [("gradients", snapshot.get("accumulated", {}))]
    originals = [stored.setdefault(index, dict(table)) for index, (_, table) in enumerate(tables)]
    weights = {role: originals[0][name] for role, name in names.items() if name in originals[0]}
    settings, migrated = upgrade_component(cls, saved, weights)
    renamed = {role: names.get(role, f"{node['name']}.{role}") for role in migrated}
    for (holds, table), original in zip(tables, originals, strict=True):
        held = {role for role in weights if names[role] in original}
        if held or table is snapshot["parameters"]:
            # Zeros stand in for frozen roles, so that a step always sees the whole layer.
            arrays = {
                k: original[names[k]] if k in held else np.zeros_like(a) for k, a in weights.items()
            }
            for role in held:
                table.pop(names[role], None)
            for role, array in upgrade_component(cls, saved, arrays, holds)[1].items():
                if role in held or role not in weights:
                    table[renamed[role]] = array
    for role in weights.keys() - migrated.keys():
        declared.pop(uses.pop(role)["name"], None)
    for role, array in migrated.items():
        uses.setdefault(role, attrs.asdict(Use(renamed[role])))
        entry = declared.setdefault(renamed[role], {"trainable": True, "statistic": False})
        entry["shape"] = list(array.shape)
    saved["settings"], saved["version"] = settings, cls.schema_version
