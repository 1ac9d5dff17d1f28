"""Migrating saved layers, with their weights all that is shaped like those, and their state."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Component, Use
from tapeloom.internal import Arrays, upgrade_component


def upgrade_layers(
    snapshot: tl.Snapshot, nodes: list[tuple[dict[str, Any], type[Component]]]
) -> None:
    """Migrate, in place, these nodes of the snapshot. Each comes with its layer's class."""
    stored: dict[int, dict[str, Any]] = {}
    for node, cls in nodes:
        _upgrade_node(snapshot, node, cls, stored)


def _upgrade_node(
    snapshot: tl.Snapshot, node: dict[str, Any], cls: type[Component], stored: dict[int, Any]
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
    learning = snapshot.get("trainer", {}).get("live", {}).get("carried", {})
    for state in (snapshot.get("carried", {}), snapshot.get("stream", {}), learning):
        blocks = {k.rpartition(".")[2]: k for k in state if k.rpartition(".")[0] == node["name"]}
        if blocks:
            old = {block: state.pop(name) for block, name in blocks.items()}
            # The weights go along, as a migrator that knows nothing of state expects to find them.
            arrays = upgrade_component(cls, saved, weights | old, "state")[1]
            new = {k: a for k, a in arrays.items() if k not in migrated or sources.get(k) in old}
            state |= {f"{node['name']}.{block}": array for block, array in (new or old).items()}
    after = {}
    for role in migrated:
        use = before.get(sources.get(role, ""), attrs.asdict(Use(f"{node['name']}.{role}")))
        stem = use["name"].removesuffix(f".{sources.get(role)}")
        after[role] = use if stem == use["name"] else use | {"name": f"{stem}.{role}"}

    for (holds, table), original in zip(tables, originals, strict=True):
        found = {role: original[u["name"]] for role, u in before.items() if u["name"] in original}
        held = {
            role
            for role in found
            if _as_used(found[role], before[role]).shape == weights[role].shape
        }
        # An optimizer's slot of another shape, such as a scalar, only follows a change of name.
        for role in found.keys() - held:
            table.pop(before[role]["name"], None)
        table |= {
            after[new]["name"]: found[old]
            for new, old in sources.items()
            if old in found.keys() - held
        }
        if held or table is snapshot["parameters"]:
            # Frozen roles are zeros, so that a step always sees the whole layer.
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
    if "trainer" in snapshot:  # The trainer restarts those of their slots that no longer fit.
        snapshot["trainer"].setdefault("migrated", []).extend(u["name"] for u in after.values())
    computed = {role: use for role, use in node["parameters"].items() if role not in before}
    node["parameters"] = computed | after
    saved["settings"], saved["version"] = settings, cls.schema_version


def _as_used(array: tl.Array, use: Mapping[str, object]) -> tl.Array:
    return array.T if use["transposed"] else array


def _sources(before: Arrays, after: Arrays) -> dict[str, str]:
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
