"""Running each migrator that a snapshot needs."""

from collections.abc import Iterable
from typing import Any, cast

import tapeloom as tl
from tapeloom.extend import migrate
from tapeloom.internal import SNAPSHOT_VERSION, saved_class
from tapeloom_plugins.formats.upgrades.layers import upgrade_layers
from tapeloom_plugins.formats.upgrades.logits import upgrade_logits
from tapeloom_plugins.formats.upgrades.optimizer import upgrade_optimizer


def upgrade(snapshot: tl.Snapshot, optimizer: bool) -> tl.Snapshot:
    """Do the work of `tapeloom.extend.upgrade`, on a copy that shares only its arrays."""
    copied = _copy_containers(snapshot)
    snapshot = cast(tl.Snapshot, migrate("snapshot", copied, copied["version"], SNAPSHOT_VERSION))
    snapshot["version"] = SNAPSHOT_VERSION
    forecast = snapshot.get("metadata", {}).get("forecast")
    if isinstance(forecast, dict) and "refitted" in forecast:  # Where 0.1.0 kept those weights.
        snapshot.setdefault("kept", {})["final"] = forecast.pop("refitted")
    nodes = snapshot.get("graph", {}).get("nodes", [])
    classes = [(node, saved_class(node["layer"])) for node in nodes]
    if old := [(n, cls) for n, cls in classes if n["layer"]["version"] != cls.schema_version]:
        upgrade_layers(snapshot, old)
    if optimizer and "trainer" in snapshot:
        if any(name.endswith(".logits") for name in snapshot["trainer"]["settings"]["loss"]):
            upgrade_logits(snapshot)
        run = snapshot["trainer"]
        if _outdated([run["settings"]["optimizer"], *run["groups"].values()]):
            upgrade_optimizer(snapshot)
    return snapshot


def _outdated(values: Iterable[object]) -> bool:
    """Whether an optimizer among these saved values, or inside one, has another version now."""
    return any(
        saved["version"] != saved_class(saved).schema_version
        or _outdated(saved["settings"].values())
        for saved in values
        if isinstance(saved, dict) and saved.get("kind") == "optimizers"
    )


def _copy_containers(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if isinstance(value, list) else value
