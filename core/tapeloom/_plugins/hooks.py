"""The hooks. Each one only registers things: it returns a mapping from name to thing.

A value may be a `Lazy` reference, which is imported when it is first used.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import pluggy

PLUGIN_API = 1
"""A plugin that needs a later interface says so in a `TAPELOOM_API` attribute."""

hookspec = pluggy.HookspecMarker("tapeloom")
"""Declares a new hook, in the object that a plugin's `TAPELOOM_HOOKSPECS` names."""
hookimpl = pluggy.HookimplMarker("tapeloom")
"""Marks a plugin's function as the hook of the same name."""

Named: TypeAlias = Mapping[str, Any] | None


@hookspec
def tapeloom_layers() -> Named:
    """`Layer`, `Cell` and `Composite` subclasses."""


@hookspec
def tapeloom_activations() -> Named:
    """`Activation` subclasses."""


@hookspec
def tapeloom_initializers() -> Named:
    """`Initializer` subclasses."""


@hookspec
def tapeloom_losses() -> Named:
    """`Loss` subclasses."""


@hookspec
def tapeloom_metrics() -> Named:
    """`Metric` subclasses."""


@hookspec
def tapeloom_optimizers() -> Named:
    """`Optimizer` subclasses."""


@hookspec
def tapeloom_schedules() -> Named:
    """`Schedule` subclasses."""


@hookspec
def tapeloom_callbacks() -> Named:
    """`Callback` subclasses."""


@hookspec
def tapeloom_sources() -> Named:
    """`Source` subclasses."""


@hookspec
def tapeloom_serializers() -> Named:
    """`Serializer` subclasses."""


@hookspec
def tapeloom_migrators() -> Named:
    """`Migrator` instances."""


@hookspec
def tapeloom_drivers() -> Named:
    """`Driver` subclasses, which run a cell over a sequence."""


@hookspec
def tapeloom_backends() -> Named:
    """`Backend` subclasses."""


@hookspec
def tapeloom_strategies() -> Named:
    """`Strategy` subclasses."""


@hookspec
def tapeloom_tasks() -> Named:
    """Classes and functions that do a whole job, such as forecasting."""


@hookspec
def tapeloom_commands() -> Named:
    """Click commands for the `tapeloom` program."""


@hookspec
def tapeloom_services() -> Named:
    """What built-in plugins do for the core, by the name of the protocol that each follows."""
