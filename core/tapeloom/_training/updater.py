"""Applying an optimizer to the flat buffers, group by group."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from numpy.typing import ArrayLike

from tapeloom._base.errors import UsageError
from tapeloom._contracts.backend import Backend
from tapeloom._contracts.optimizer import Optimizer, Update
from tapeloom._contracts.steps import Apply
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
from tapeloom._training.groups import (
    Group,
    kind_of,
    settings_of,
    warn_of_inner_rates,
    with_settings,
)
from tapeloom._training.weights import Weights

_SHARED = "(shared)"  # Stands for a parameter's name in the slots of shared state.


class _SharedState(dict[str, Array]):
    """Arrays by slot. Assigning to a slot copies into it, so that the change is saved."""

    def __setitem__(self, slot: str, value: ArrayLike) -> None:
        self[slot][...] = value


@attrs.frozen
class _Confine(Optimizer):
    """Putting weights back on their bounds, as a rule that a backend can compile."""

    elementwise = True

    def update(self, update: Update) -> None:
        update.parameter.clip(update.state["low"], update.state["high"], out=update.parameter)


@attrs.define
class _Family:
    """The groups that have one kind of optimizer, and the state that they share."""

    prefix: str
    shared: _SharedState
    groups: list[Group] = attrs.Factory(list)
    updates: list[Update] = attrs.Factory(list)


class Updater:
    """The optimizers' state, and the pass that changes the parameters.

    Attributes:
        count: Updates since the state was fresh.
        state: Arrays by slot and then by parameter. In a group with an optimizer of its own,
            the slots are named `group/slot`.
        has_other_weights: Whether some optimizer's weights for use differ from the live ones.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        settings: Mapping[str, Mapping[str, Any]],
        members: Mapping[str, Sequence[str]],
        parameters: Weights,
        gradients: NamedArrays,
        backend: Backend,
    ) -> None:
        self._parameters, self._gradients, self._backend = parameters, gradients, backend
        self.count = 0
        self.state: dict[str, dict[str, Array]] = {}
        self.groups: dict[str, Group] = {}
        self._prefixes: dict[str, str] = {}
        self._spans: dict[str, list[str]] = {}  # The parameters in each update, by its name.
        families: dict[tuple[object, ...], _Family] = {}
        warn_of_inner_rates(optimizer)
        # The default group comes first, so that its optimizer's shared slots have no prefix.
        for name in reversed(list(members)):
            changes = {k: v for k, v in settings.get(name, {}).items() if k != "parameters"}
            chosen, prefix = optimizer, ""
            if "optimizer" in changes and "optimizer" not in settings_of(optimizer):
                chosen, prefix = Optimizer.resolve(changes.pop("optimizer")), f"{name}/"
                warn_of_inner_rates(chosen)
            chosen, self._prefixes[name] = with_settings(chosen, changes), prefix
            if kind_of(chosen) not in families:
                shared = _SharedState(chosen.start_shared(backend.xp))
                families[kind_of(chosen)] = _Family(prefix, shared)
            family = families[kind_of(chosen)]
            spans = self._neighbours(members[name], merge=chosen.elementwise)
            updates = [self._start(chosen, names, prefix, family.shared) for names in spans]
            self.groups[name] = Group(chosen, members[name], updates, backend)
            family.groups.append(self.groups[name])
            family.updates += updates
        self.groups = {name: self.groups[name] for name in members}
        self._active = [group for group in self.groups.values() if group.parameters]
        self._bounds = {
            name: [backend.xp.asarray(end) for end in parameters.bounds[name]]
            for group in self._active
            for name in parameters.bounds.keys() & set(group.parameters)
        }
        bounded = list(map(self._confining, self._bounds))
        self._confine = [backend.prepare_update(_Confine(), bounded)] if bounded else []
        self._sharing = [
            family
            for family in families.values()
            if family.updates and (family.shared or _overrides(family.groups[0], "update_shared"))
        ]
        for family in self._sharing:
            for slot, array in family.shared.items():
                self.state.setdefault(family.prefix + slot, {})[_SHARED] = array
        self.has_other_weights = any(_overrides(group, "for_use") for group in self._active)
        # Where an optimizer keeps a copy of the weights: those that its last update left.
        self._left = [
            (group, update, update.parameter.copy())
            for group in self._active
            if _overrides(group, "follow_weights")
            for update in group._updates
        ]

    def apply(self, rate_factor: float, gradient_factor: float) -> None:
        """Update every group, and put whatever has left its bounds back on them."""
        for group, update, left in self._left:
            if (update.parameter != left).any():
                group.optimizer.follow_weights(update, left)
        self.count += 1
        if self._sharing:
            self._gradients.flat *= gradient_factor
            gradient_factor = 1.0
            for group in self._active:
                for update in group._updates:
                    update.lr, update.count = group.optimizer.lr * rate_factor, self.count
            for family in self._sharing:
                family.groups[0].optimizer.update_shared(family.shared, family.updates)
        for group in self._active:
            group.apply(group.optimizer.lr * rate_factor, self.count, gradient_factor)
        for confine in self._confine:
            confine(0.0, self.count, 1.0)
        self._note_weights()

    def applies(self) -> list[Apply]:
        """Return the calls that `apply` comes to, or none if it has more to do between them."""
        if self._left or self._sharing:
            return []
        return [group.apply for group in self._active] + self._confine

    def rates(self, factor: float) -> list[float]:
        """Return the rate for each of `applies`."""
        return [group.optimizer.lr * factor for group in self._active] + [0.0] * len(self._confine)

    def _confining(self, name: str) -> Update:
        xp, parameter = self._backend.xp, self._parameters[name]
        low, high = (xp.broadcast_to(end, parameter.shape).flatten() for end in self._bounds[name])
        gradient, ends = self._gradients[name].reshape(-1), {"low": low, "high": high}
        return Update(xp, name, parameter.reshape(-1), gradient, ends)

    def weights_for_use(self) -> dict[str, Array]:
        """Return every parameter as its optimizer would have it used. Most are the live arrays."""
        weights, followed = dict(self._parameters), self._followed()
        for group in self._active if self.has_other_weights and self.count else ():
            for update in (followed.get(each.name, each) for each in group._updates):
                update.count = self.count
                if (found := group.optimizer.for_use(update)) is not update.parameter:
                    weights |= self._by_name(found, self._spans[update.name])
        for name, (low, high) in self._bounds.items():
            if weights[name] is not self._parameters[name]:
                weights[name] = self._backend.xp.asarray(weights[name].clip(low, high))
        return weights

    def slots(self) -> dict[str, dict[str, Array]]:
        """Return `state` as the next update will find it, once it has followed the weights."""
        slots, followed = {slot: dict(each) for slot, each in self.state.items()}, self._followed()
        for key, group in self.groups.items():
            for name in followed.keys() & set(group.parameters):
                for slot, array in followed[name].state.items():
                    views = self._slot_views(group.optimizer, array, self._spans[name])
                    slots[self._prefixes[key] + slot] |= views
        return slots

    def _followed(self) -> dict[str, Update]:
        """Return copies of the updates whose weights were set by hand, which have followed those.

        The state itself waits for the next update, as the weights may yet be put back.
        """
        copies = {}
        for group, update, left in self._left:
            if (update.parameter != left).any():
                state = {slot: array.copy() for slot, array in update.state.items()}
                copies[update.name] = attrs.evolve(update, state=state)
                group.optimizer.follow_weights(copies[update.name], left)
        return copies

    def _note_weights(self) -> None:
        for _, update, left in self._left:
            left[...] = update.parameter

    def fresh_state(self) -> dict[str, dict[str, Array]]:
        """Return, on the host, the state as it is before the first update."""
        xp, state = self._backend.xp, {slot: dict(arrays) for slot, arrays in self.state.items()}
        for key, group in self.groups.items():
            for name in group.parameters:
                for slot, array in group.optimizer.start(xp, self._parameters[name]).items():
                    state[self._prefixes[key] + slot][name] = self._backend.download(array)
        for family in self._sharing:
            for slot, array in family.groups[0].optimizer.start_shared(xp).items():
                state[family.prefix + slot][_SHARED] = self._backend.download(array)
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
        self._note_weights()
        for name, optimizer in optimizers.items():
            self.groups[name].optimizer = optimizer

    def _neighbours(self, names: Sequence[str], *, merge: bool) -> list[list[str]]:
        """Group the parameters that lie side by side in the flat buffer, to update them as one."""
        spans: list[list[str]] = []
        for name in names:
            if merge and spans and self._parameters.adjoin(spans[-1][-1], name):
                spans[-1].append(name)
            else:
                spans.append([name])
        return spans

    def _start(
        self, optimizer: Optimizer, names: list[str], prefix: str, shared: _SharedState
    ) -> Update:
        def span(arrays: NamedArrays) -> Array:
            if not optimizer.elementwise:
                return arrays[names[0]]
            return arrays.flat[arrays.ranges[names[0]].start : arrays.ranges[names[-1]].stop]

        xp, parameter = self._backend.xp, span(self._parameters.holder(names[0]))
        state, self._spans[names[0]] = optimizer.start(xp, parameter), names
        for slot, array in state.items():
            if optimizer.elementwise and getattr(array, "shape", None) != parameter.shape:
                raise UsageError(
                    f"{type(optimizer).__name__} is elementwise, so its slot {slot!r} must be "
                    "shaped like the parameter. Return state for all parameters from "
                    "start_shared, or set elementwise = False to keep some for each."
                )
            views = self._slot_views(optimizer, array, names)
            self.state.setdefault(prefix + slot, {}).update(views)
        return Update(xp, names[0], parameter, span(self._gradients), state, shared=shared)

    def _slot_views(self, optimizer: Optimizer, slot: Array, names: list[str]) -> dict[str, Array]:
        return self._by_name(slot, names) if optimizer.elementwise else {names[0]: slot}

    def _by_name(self, merged: Array, names: list[str]) -> dict[str, Array]:
        """Cut an array that covers neighbouring parameters into a view for each."""
        views, start, flat = {}, 0, merged.reshape(-1)
        for name in names:
            parameter = self._parameters[name]
            views[name] = flat[start : (start := start + parameter.size)].reshape(parameter.shape)
        return views


def _overrides(group: Group, method: str) -> bool:
    return getattr(type(group.optimizer), method) is not getattr(Optimizer, method)
