"""Migrators: small steps on plain data, chained from a stored version to today's."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from tapeloom._base.errors import FileError, PluginError, TapeloomError
from tapeloom._plugins.discovery import Extension
from tapeloom._plugins.registry import Entry, registry


@attrs.frozen
class Migrator(Extension):
    """One step, from `version` to `version + 1`, for a format (by name) or a component class.

    `step` changes a dict in place or returns a new one. For a component the dict has:

    - `"settings"`: the saved fields;
    - `"arrays"`: a layer's arrays by role, or an optimizer's state by slot and parameter;
    - `"holds"`: `"weights"`, `"gradients"`, `"optimizer"` or `"state"`. A layer's step runs once
      for each set of arrays shaped like its parameters, so that optimizer state follows a
      reshape, and once for any carried state, whose blocks are then beside the weights.
    """

    _kind = "migrators"

    subject: str | type
    version: int
    step: Callable[[dict[str, Any]], dict[str, Any] | None]


def migrate(subject: str | type, data: dict[str, Any], stored: int, current: int) -> dict[str, Any]:
    """Take `data` from version `stored` of `subject` to version `current`."""
    name = subject if isinstance(subject, str) else subject.__name__
    if type(stored) is not int or stored < 0:
        raise FileError(f"The stored version of {name} should be a whole number, not {stored!r}.")
    if stored > current:
        raise FileError(
            f"This is version {stored} of {name}, newer than version {current}, which is the "
            "latest known here. Upgrade Tapeloom or the plugin that wrote it."
        )
    for version in range(stored, current):
        entry, migrator = _find(subject, name, version)
        try:
            result = migrator.step(data)
        except TapeloomError:
            raise
        except Exception as error:
            raise FileError(
                f"Migrator {entry.name!r} failed on version {version} of {name}: {error!r}."
            ) from error
        data = data if result is None else result
    return data


def _find(subject: str | type, name: str, version: int) -> tuple[Entry, Migrator]:
    failures = ""
    for entry in registry.entries("migrators"):
        try:
            migrator = entry.load()
        except PluginError as error:  # It may well belong to another chain.
            failures += f" {error}"
        else:
            if migrator.subject == subject and migrator.version == version:
                return entry, migrator
    raise FileError(
        f"No migrator takes {name} from version {version} to {version + 1}. "
        f"Its plugin must register one in tapeloom_migrators.{failures}"
    )


def upgrade_component(
    cls: Any, saved: Mapping[str, Any], arrays: Mapping[str, Any], holds: str = "weights"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a saved component's settings and arrays at its class's current version."""
    data = {"settings": saved["settings"], "arrays": dict(arrays), "holds": holds}
    if saved["version"] != cls.schema_version:
        data = migrate(cls, copy.deepcopy(data), saved["version"], cls.schema_version)
    return data["settings"], data["arrays"]
