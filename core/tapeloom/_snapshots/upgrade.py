"""Bringing a stored snapshot up to today's versions, by running migrators over its sections."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, cast

from tapeloom._base.errors import FileError, UsageError
from tapeloom._plugins.component import saved_class
from tapeloom._plugins.migration import migrate
from tapeloom._plugins.registry import registry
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


def upgrade(snapshot: Snapshot, *, optimizer: bool = True) -> Snapshot:
    """Return a snapshot with its layout, its layers and its `optimizer` at today's versions.

    A model that only predicts leaves the optimizer out, and so does without its plugin.
    """
    with well_formed():
        copied = _copy_containers(snapshot)
        snapshot = cast(Snapshot, migrate("snapshot", copied, copied["version"], SNAPSHOT_VERSION))
        snapshot["version"] = SNAPSHOT_VERSION
        nodes = snapshot.get("graph", {}).get("nodes", [])
        classes = [(node, saved_class(node["layer"])) for node in nodes]
        if old := [(n, cls) for n, cls in classes if n["layer"]["version"] != cls.schema_version]:
            registry.find("services", "upgrade_layers")(snapshot, old)
        if optimizer and "trainer" in snapshot:
            if any(name.endswith(".logits") for name in snapshot["trainer"]["settings"]["loss"]):
                registry.find("services", "upgrade_logits")(snapshot)
            run = snapshot["trainer"]
            if _outdated([run["settings"]["optimizer"], *run["groups"].values()]):
                registry.find("services", "upgrade_optimizer")(snapshot)
    return snapshot


def _outdated(values: Iterable[Any]) -> bool:
    """Whether an optimizer among these saved values, or inside one, has another version now."""
    return any(
        saved["version"] != saved_class(saved).schema_version
        or _outdated(saved["settings"].values())
        for saved in values
        if isinstance(saved, dict) and saved.get("kind") == "optimizers"
    )


def _copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if isinstance(value, list) else value
