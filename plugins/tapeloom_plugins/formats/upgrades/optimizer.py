"""Migrating a saved optimizer."""

import tapeloom as tl
from tapeloom.extend import Component, upgrade_component


def upgrade_optimizer(snapshot: tl.Snapshot, cls: type[Component]) -> None:
    """Migrate the optimizer, its state, and the settings that a plan's groups put in its place."""
    settings = snapshot["trainer"]["settings"]
    saved = settings["optimizer"]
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
