"""Migrating saved optimizers."""

from typing import Any, TypeAlias

import tapeloom as tl
from tapeloom.extend import Component, registry
from tapeloom.internal import upgrade_component

Saved: TypeAlias = dict[str, Any]
Slots: TypeAlias = dict[str, dict[str, tl.Array]]


def upgrade_optimizer(snapshot: tl.Snapshot) -> None:
    """Migrate each optimizer, its state, and the settings that a plan's groups put in its place."""
    run, remaining = snapshot["trainer"], dict(snapshot["optimizer"])
    main, plan = run["settings"]["optimizer"], run["settings"]["plan"]["groups"]
    owners = [name for name in plan if "optimizer" in plan[name].keys() - main["settings"].keys()]
    states: dict[str, Slots] = {}
    for name in sorted(owners, key=len, reverse=True):  # One name may start with another.
        slots = [slot for slot in remaining if slot.startswith(f"{name}/")]
        states[name] = {slot.removeprefix(f"{name}/"): remaining.pop(slot) for slot in slots}

    # If every parameter is in a group with its own optimizer, the main one has no slots.
    run["settings"]["optimizer"], snapshot["optimizer"] = _upgraded(main, remaining)
    for name, current in run["groups"].items():
        state = states.get(name, remaining)
        run["groups"][name], migrated = _upgraded(current, state)
        if name in states:
            snapshot["optimizer"] |= {f"{name}/{slot}": table for slot, table in migrated.items()}
            given = plan[name].pop("optimizer")
            named = isinstance(given, str)
            plan[name] = _upgraded_group(plan[name], current if named else given, state)
            plan[name]["optimizer"] = given if named else _upgraded(given, state)[0]
        elif name in plan:
            plan[name] = _upgraded_group(plan[name], main, state)


def _upgraded(saved: Saved, state: Slots) -> tuple[Saved, Slots]:
    """Return an optimizer and its state at today's version, with any that it wraps."""
    cls: type[Component] = registry.find("optimizers", f"{saved['provider']}:{saved['name']}")
    settings, state = upgrade_component(cls, saved, state, "optimizer")
    settings = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict) and value.get("kind") == "optimizers":
            settings[key], state = _upgraded(value, state)
    return saved | {"settings": settings, "version": cls.schema_version}, state


def _upgraded_group(group: Saved, optimizer: Saved, state: Slots) -> Saved:
    """Return a plan's group, whose entries override the settings of `optimizer`."""
    own = {key: value for key, value in group.items() if key != "parameters"}
    base = _upgraded(optimizer, state)[0]["settings"]
    merged = _upgraded(optimizer | {"settings": optimizer["settings"] | own}, state)[0]["settings"]
    changed = {key: value for key, value in merged.items() if key in own or value != base.get(key)}
    return changed | {"parameters": group["parameters"]}
