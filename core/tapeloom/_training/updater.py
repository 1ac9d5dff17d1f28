"""Applying an optimizer to the flat buffers, group by group."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from tapeloom._base.errors import TapeloomError, UsageError, suggest
from tapeloom._contracts.backend import Apply, Backend
from tapeloom._contracts.optimizer import Optimizer, Update
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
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
        settings = _settings(self.optimizer)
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


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    fields = [field for field in attrs.fields(type(optimizer)) if field.init]
    return {field.alias: getattr(optimizer, field.name) for field in fields}


def with_settings(optimizer: Optimizer, changes: Mapping[str, Any]) -> Optimizer:
    """Return the optimizer with some settings changed."""
    return create(type(optimizer), {**_settings(optimizer), **changes})  # type: ignore[no-any-return]


class Updater:
    """The optimizer's state, and the pass that changes the parameters.

    Attributes:
        count: Updates since the state was fresh.
        state: Arrays by slot and then by parameter.
    """

    def __init__(
        self,
        groups: Mapping[str, tuple[Optimizer, Sequence[str]]],
        parameters: NamedArrays,
        gradients: NamedArrays,
        backend: Backend,
    ) -> None:
        self._parameters, self._gradients, self._backend = parameters, gradients, backend
        self.count = 0
        self.state: dict[str, dict[str, Array]] = {}
        self.groups = {}
        for group, (optimizer, members) in groups.items():
            spans = (
                self._neighbours(members) if optimizer.elementwise else [[name] for name in members]
            )
            updates = [self._start(optimizer, names) for names in spans]
            self.groups[group] = Group(optimizer, members, updates, backend)
        self._active = [group for group in self.groups.values() if group.parameters]

    def apply(self, rate_factor: float, gradient_factor: float) -> None:
        """Update every group."""
        self.count += 1
        for group in self._active:
            group.apply(group.optimizer.lr * rate_factor, self.count, gradient_factor)

    def fresh_state(self) -> dict[str, dict[str, Array]]:
        """Return, on the host, the state as it is before the first update."""
        state: dict[str, dict[str, Array]] = {}
        for group in self._active:
            for name in group.parameters:
                started = group.optimizer.start(self._backend.xp, self._parameters[name])
                for slot, array in started.items():
                    state.setdefault(slot, {})[name] = self._backend.download(array)
        return state

    def restore(
        self,
        state: Mapping[str, Mapping[str, Array]],
        count: int,
        optimizers: Mapping[str, Optimizer],
    ) -> None:
        """Copy in saved state, and give the groups that `optimizers` names their saved settings."""
        for slot, arrays in self.state.items():
            for name, view in arrays.items():
                self._backend.upload(view, state[slot][name])
        self.count = count
        for name, optimizer in optimizers.items():
            self.groups[name].optimizer = optimizer

    def _neighbours(self, names: Sequence[str]) -> list[list[str]]:
        """Group the parameters that lie side by side in the flat buffer, to update them as one."""
        spans: list[list[str]] = []
        ranges = self._parameters.ranges
        for name in names:
            if spans and ranges[spans[-1][-1]].stop == ranges[name].start:
                spans[-1].append(name)
            else:
                spans.append([name])
        return spans

    def _start(self, optimizer: Optimizer, names: list[str]) -> Update:
        def span(arrays: NamedArrays) -> Array:
            if not optimizer.elementwise:
                return arrays[names[0]]
            return arrays.flat[arrays.ranges[names[0]].start : arrays.ranges[names[-1]].stop]

        xp, ranges = self._backend.xp, self._parameters.ranges
        state = optimizer.start(xp, span(self._parameters))
        for slot, array in state.items():
            for name in names:
                start, view = ranges[name].start - ranges[names[0]].start, self._parameters[name]
                self.state.setdefault(slot, {})[name] = (
                    array[start : start + view.size].reshape(view.shape)
                    if optimizer.elementwise
                    else array
                )
        return Update(xp, names[0], span(self._parameters), span(self._gradients), state)
