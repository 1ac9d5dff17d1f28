"""One call of `Trainer.fit`, as its callbacks see it. A plugin has the loop."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

import attrs

from tapeloom._base.forks import cached
from tapeloom._base.settings import NonNegative, checked
from tapeloom._execution.batches import Source
from tapeloom._training.state import RunState

_Callback = TypeVar("_Callback")


@attrs.frozen
class Limits:
    """When `fit` stops. They never change what a step computes."""

    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None

    def __attrs_post_init__(self) -> None:
        checked("max_epochs", self.epochs, NonNegative[int] | None)
        checked("max_steps", self.steps, NonNegative[int] | None)
        checked("max_seconds", self.seconds, NonNegative[float] | None)


@attrs.define(eq=False, slots=False)
class Fit(Generic[_Callback]):
    """What `fit` was given, and how far it is. Callbacks find it as `trainer.fitting`.

    Attributes:
        limits: As the run's totals.
        new_data: Whether the run has trained before, and not on this data.
        stepping: Whether the loop's own step is in hand. Only such steps count in the history.
        watches_gradients: Whether some callback may want them.
        callback_states: Gives the state of each callback that has any, once they have started.
    """

    source: Source
    validation: Source | None
    validate_every: int | None
    limits: Limits
    callbacks: list[_Callback]
    allow_changes: bool
    state: RunState
    started: float = attrs.Factory(time.monotonic)
    new_data: bool = False
    stepping: bool = False
    watches_gradients: bool = True
    callback_states: Callable[[], dict[str, object]] = dict

    @cached
    def identity(self) -> dict[str, object]:
        """A description of the data, for telling whether a saved run had the same."""
        return {
            "training": self.source.identity(),
            "validation": None if self.validation is None else self.validation.identity(),
            "validate_every": self.validate_every,
        }
