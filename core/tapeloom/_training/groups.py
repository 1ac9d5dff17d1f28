"""Groups of parameters, and the settings of their optimizers."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from tapeloom._base.errors import TapeloomError, TapeloomWarning, UsageError, suggest
from tapeloom._contracts.backend import Backend
from tapeloom._contracts.optimizer import Optimizer, Update
from tapeloom._contracts.steps import Apply
from tapeloom._plugins.component import create


class _UnknownSettingError(TapeloomError, AttributeError):
    pass


class Group:
    """Parameters that share optimizer settings, which are attributes: `group.lr = 0.1`.

    Attributes:
        parameters: The names of its parameters.
        optimizer: The settings as they stand.
    """

    parameters: tuple[str, ...]
    optimizer: Optimizer
    apply: Apply
    _updates: list[Update]
    _backend: Backend

    def __init__(
        self, optimizer: Optimizer, names: Sequence[str], updates: list[Update], backend: Backend
    ) -> None:
        vars(self).update(parameters=tuple(names), _updates=updates, _backend=backend)
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        settings = settings_of(self.optimizer)
        if name not in settings:
            owner = type(self.optimizer).__name__
            raise _UnknownSettingError(
                f"{owner} has no setting {name!r}. {suggest(name, settings)}"
            )
        return settings[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "optimizer":
            self.__getattr__(name)
            value = with_settings(self.optimizer, {name: value})
        elif type(value) is not type(vars(self).get(name, value)):
            raise UsageError(
                f"This group's state belongs to {type(self.optimizer).__name__}, but it was given "
                f"{value!r}. To change the kind of optimizer, make a new Trainer."
            )
        vars(self).update(apply=self._backend.prepare_update(value, self._updates), optimizer=value)

    def __repr__(self) -> str:
        return f"Group({self.optimizer!r}, {list(self.parameters)})"


def settings_of(optimizer: Optimizer) -> dict[str, object]:
    fields = [field for field in attrs.fields(type(optimizer)) if field.init]
    return {field.alias: getattr(optimizer, field.name) for field in fields}


def with_settings(optimizer: Optimizer, changes: Mapping[str, object]) -> Optimizer:
    """Return the optimizer with some settings changed."""
    changed: Optimizer = create(type(optimizer), {**settings_of(optimizer), **changes})
    if any(isinstance(value, Optimizer) for value in changes.values()):
        warn_of_inner_rates(changed)
    return changed


def _wrapped(optimizer: Optimizer) -> list[Optimizer]:
    return [value for value in settings_of(optimizer).values() if isinstance(value, Optimizer)]


def kind_of(optimizer: Optimizer) -> tuple[object, ...]:
    """Return the classes of an optimizer and of those inside it, which decide its state."""
    return type(optimizer), *map(kind_of, _wrapped(optimizer))


def warn_of_inner_rates(outer: Optimizer) -> None:
    """Warn if a wrapper's rate overrides another, unless only the wrapper's was chosen."""

    def chosen(optimizer: Optimizer) -> bool:
        return bool(optimizer.lr != attrs.fields(type(optimizer)).lr.default)

    for inner in _wrapped(outer):
        if inner.lr != outer.lr and (chosen(inner) or not chosen(outer)):
            message = (
                f"{type(outer).__name__} is handed its own lr={outer.lr} in each update, not the "
                f"lr={inner.lr} of the {type(inner).__name__} inside it. Give both the same rate."
            )
            warnings.warn(message, TapeloomWarning, stacklevel=5)
        warn_of_inner_rates(inner)
