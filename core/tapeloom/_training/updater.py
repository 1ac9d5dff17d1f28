"""Applying an optimizer to the flat buffers, group by group."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
from numpy.typing import ArrayLike

from tapeloom._base.errors import UsageError
from tapeloom._contracts.backend import Backend
from tapeloom._contracts.optimizer import Optimizer, Update
from tapeloom._contracts.steps import Apply
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
from tapeloom._snapshots.sections import Arrays
from tapeloom._training.groups import (
    Group,
    kind_of,
    settings_of,
    warn_of_inner_rates,
    with_settings,
)
from tapeloom._training.weights import Weights

Slots: TypeAlias = dict[str, Arrays]
_APPLY = operator.attrgetter("apply")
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
class _Span:
    """Parameters that an optimizer is handed as one: neighbours if it is elementwise, or else one.

    Attributes:
        parameters: Each of those by name.
        prefix: That of its slots' names.
        left: The weights that the last update left, if the optimizer keeps a copy of them.
    """

    group: Group
    update: Update
    parameters: Arrays
    prefix: str
    left: Array | None

    def by_name(self, merged: Array) -> Arrays:
        """Cut an array that covers the parameters into a view for each."""
        views, start, flat = {}, 0, merged.reshape(-1)
        for name, parameter in self.parameters.items():
            views[name] = flat[start : (start := start + parameter.size)].reshape(parameter.shape)
        return views

    def followed(self, *, in_place: bool = False) -> Update:
        """Return the update, with state that has followed any weights that were set by hand.

        That is a copy, unless an update is due: until then the weights may yet be put back.
        """
        update = self.update
        if self.left is not None and (update.parameter != self.left).any():
            if not in_place:
                update = attrs.evolve(update, state={k: a.copy() for k, a in update.state.items()})
            self.group.optimizer.follow_weights(update, self.left)
        return update


@attrs.define
class _Family:
    """The groups that have one kind of optimizer, led by the `first`, and their shared state."""

    first: Group
    prefix: str
    shared: _SharedState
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
        self.count, self._spans, groups = 0, list[_Span](), dict[str, Group]()
        families: dict[tuple[object, ...], _Family] = {}
        warn_of_inner_rates(optimizer)
        # The default group comes first, so that its optimizer's shared slots have no prefix.
        for name in reversed(list(members)):
            changes = {k: v for k, v in settings.get(name, {}).items() if k != "parameters"}
            chosen, prefix = optimizer, ""
            if "optimizer" in changes and "optimizer" not in settings_of(optimizer):
                chosen, prefix = Optimizer.resolve(changes.pop("optimizer")), f"{name}/"
                warn_of_inner_rates(chosen)
            family = families.get(kind := kind_of(chosen := with_settings(chosen, changes)))
            shared = family.shared if family else _SharedState(chosen.start_shared(backend.xp))
            runs = self._neighbours(members[name], merge=chosen.elementwise)
            updates = [self._start(chosen, names, shared) for names in runs]
            group = groups[name] = Group(chosen, members[name], updates, backend)
            families.setdefault(kind, _Family(group, prefix, shared)).updates += updates
            for update, names in zip(updates, runs, strict=True):
                left = update.parameter.copy() if _overrides(group, "follow_weights") else None
                self._spans.append(
                    _Span(group, update, {k: parameters[k] for k in names}, prefix, left)
                )
        self.groups = {name: groups[name] for name in members}
        self._active = [group for group in self.groups.values() if group.parameters]
        self.has_other_weights = any(_overrides(group, "for_use") for group in self._active)
        self._bounds = {
            name: [backend.xp.asarray(end) for end in parameters.bounds[name]]
            for name in gradients
            if name in parameters.bounds
        }
        if self._bounds:
            bounded = list(map(self._confining, self._bounds))
            self._active.append(Group(_Confine(0.0), (), bounded, backend))
        self._sharing = [
            family
            for family in families.values()
            if family.updates and (family.shared or _overrides(family.first, "update_shared"))
        ]
        self._following = [(span, span.left) for span in self._spans if span.left is not None]
        self.state = self._by_slot(lambda span: span.update.state, lambda family: family.shared)

    def apply(self, rate_factor: float, gradient_factor: float) -> None:
        """Update every group, and put whatever has left its bounds back on them."""
        for span, _ in self._following:
            span.followed(in_place=True)
        self.count += 1
        if self._sharing:
            self._gradients.flat *= gradient_factor
            gradient_factor = 1.0
            for span in self._spans:
                span.update.lr = span.group.optimizer.lr * rate_factor
                span.update.count = self.count
            for family in self._sharing:
                family.first.optimizer.update_shared(family.shared, family.updates)
        for group in self._active:
            group.apply(group.optimizer.lr * rate_factor, self.count, gradient_factor)
        self._note_weights()

    def applies(self) -> list[Apply]:
        """Return the calls that `apply` comes to, or none if it has more to do between them."""
        return [] if self._following or self._sharing else list(map(_APPLY, self._active))

    def rates(self, factor: float) -> list[float]:
        """Return the rate for each of `applies`."""
        return [group.optimizer.lr * factor for group in self._active]

    def weights_for_use(self) -> Arrays:
        """Return every parameter as its optimizer would have it used. Most are the live arrays."""
        weights = dict(self._parameters)
        for span in self._spans if self.has_other_weights and self.count else ():
            (update := span.followed()).count = self.count
            if (found := span.group.optimizer.for_use(update)) is not update.parameter:
                weights |= span.by_name(found)
        for name, (low, high) in self._bounds.items():
            if weights[name] is not self._parameters[name]:
                weights[name] = self._backend.xp.asarray(weights[name].clip(low, high))
        return weights

    def slots(self) -> Slots:
        """Return `state` as the next update will find it, once it has followed the weights."""
        return self._by_slot(lambda span: span.followed().state, lambda family: family.shared)

    def fresh_state(self) -> Slots:
        """Return, on the host, the state as it is before the first update."""
        xp, download = self._backend.xp, self._backend.download
        slots = self._by_slot(
            lambda span: span.group.optimizer.start(xp, span.update.parameter),
            lambda family: family.first.optimizer.start_shared(xp),
        )
        return {slot: {k: download(a) for k, a in each.items()} for slot, each in slots.items()}

    def restore(self, state: Slots, count: int, optimizers: Mapping[str, Optimizer]) -> None:
        """Copy in saved state, and give the groups that `optimizers` names their saved settings."""
        for slot, arrays in self.state.items():
            for name, view in arrays.items():
                self._backend.upload(view, state[slot][name])
        self.count = count
        self._note_weights()
        for name, optimizer in optimizers.items():
            self.groups[name].optimizer = optimizer

    def _note_weights(self) -> None:
        for span, left in self._following:
            left[...] = span.update.parameter

    def _by_slot(
        self, own: Callable[[_Span], Arrays], shared: Callable[[_Family], Arrays]
    ) -> Slots:
        """Arrange some state of each span, and of each family, as `state` is."""
        slots: Slots = {}
        for span in self._spans:
            for slot, array in own(span).items():
                is_merged = span.group.optimizer.elementwise
                views = span.by_name(array) if is_merged else {span.update.name: array}
                slots.setdefault(span.prefix + slot, {}).update(views)
        for family in self._sharing:
            for slot, array in shared(family).items():
                slots.setdefault(family.prefix + slot, {})[_SHARED] = array
        return slots

    def _confining(self, name: str) -> Update:
        xp, parameter = self._backend.xp, self._parameters[name]
        low, high = (xp.broadcast_to(end, parameter.shape).flatten() for end in self._bounds[name])
        gradient, ends = self._gradients[name].reshape(-1), {"low": low, "high": high}
        return Update(xp, name, parameter.reshape(-1), gradient, ends)

    def _neighbours(self, names: Sequence[str], *, merge: bool) -> list[list[str]]:
        """Group the parameters that lie side by side in the flat buffer, to update them as one."""
        spans: list[list[str]] = []
        for name in names:
            if merge and spans and self._parameters.adjoin(spans[-1][-1], name):
                spans[-1].append(name)
            else:
                spans.append([name])
        return spans

    def _start(self, optimizer: Optimizer, names: list[str], shared: _SharedState) -> Update:
        def span(arrays: NamedArrays) -> Array:
            if not optimizer.elementwise:
                return arrays[names[0]]
            return arrays.flat[arrays.ranges[names[0]].start : arrays.ranges[names[-1]].stop]

        xp, parameter = self._backend.xp, span(self._parameters.holder(names[0]))
        state = optimizer.start(xp, parameter)
        for slot, array in state.items():
            if optimizer.elementwise and getattr(array, "shape", None) != parameter.shape:
                raise UsageError(
                    f"{type(optimizer).__name__} is elementwise, so its slot {slot!r} must be "
                    "shaped like the parameter. Return state for all parameters from "
                    "start_shared, or set elementwise = False to keep some for each."
                )
        return Update(xp, names[0], parameter, span(self._gradients), state, shared=shared)


def _overrides(group: Group, method: str) -> bool:
    return getattr(type(group.optimizer), method) is not getattr(Optimizer, method)
