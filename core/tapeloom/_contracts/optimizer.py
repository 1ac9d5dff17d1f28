"""The contracts for optimizers and learning-rate schedules."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from tapeloom._base.errors import MissingMethodError
from tapeloom._base.settings import NonNegative
from tapeloom._graph.call import Array
from tapeloom._plugins.component import Component


@attrs.define(eq=False)
class Update:
    """What an optimizer is handed for one parameter.

    Attributes:
        xp: The array module.
        name: The parameter's name, or the first of a merged range.
        parameter: To change in place.
        gradient: Already averaged and clipped. The optimizer may overwrite it.
        state: The arrays from `start`, to change in place.
        lr: This update's rate, after groups and the schedule.
        count: This update's number, from 1.
        shared: The arrays from `start_shared`, which are the same for every parameter.
    """

    xp: Any
    name: str
    parameter: Array
    gradient: Array
    state: dict[str, Array]
    lr: float = 0.0
    count: int = 0
    shared: dict[str, Array] = attrs.Factory(dict)


@attrs.frozen
class Optimizer(Component):
    """A rule for updating one parameter. The trainer adds clipping, schedules and groups."""

    _kind = "optimizers"

    elementwise: ClassVar[bool] = False
    """Whether each element's update depends on that element alone.

    If so, neighbouring parameters are handed over as one flat array, which is faster.
    Every array from `start` must then have the shape of the parameter.
    """

    lr: NonNegative[float] = 1e-3

    def start(self, xp: Any, parameter: Array) -> dict[str, Array]:
        """Return the state for a parameter, by slot."""
        return {}

    def update(self, update: Update) -> None:
        """Change `update.parameter` and `update.state` in place."""
        raise MissingMethodError(f"{type(self).__name__} must define update(self, update).")

    def start_shared(self, xp: Any) -> dict[str, Array]:
        """Return the state that belongs to all parameters together, by slot."""
        return {}

    def update_shared(self, shared: dict[str, Array], updates: Sequence[Update]) -> None:
        """Change the shared state, once before each round of `update` calls.

        `updates` covers every group that has this kind of optimizer, each with its own rate.
        `self` has the default group's settings, or else those of the last of these groups.
        """

    def follow_weights(self, update: Update, before: Array) -> None:
        """Bring any copy of the weights in `update.state` into line with `update.parameter`.

        Something else, such as `load_weights`, has changed that from `before`.
        """

    def for_use(self, update: Update) -> Array:
        """Return the weights to validate and ship, if training works on others. Change nothing."""
        return update.parameter


@attrs.frozen
class Schedule(Component):
    """A factor on the learning rates that changes during a run. Its `state` is a saved dict."""

    _kind = "schedules"

    def factor(self, update: int, state: Mapping[str, Any]) -> float:
        """Return the factor for an update, counted from 0."""
        raise MissingMethodError(f"{type(self).__name__} must define factor(self, update, state).")

    def observe(self, record: Mapping[str, float], state: dict[str, Any]) -> None:
        """See a new record of the history."""
