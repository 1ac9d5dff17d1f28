"""The contract for callbacks."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tapeloom._graph.call import Array
from tapeloom._plugins.discovery import Extension

if TYPE_CHECKING:
    from tapeloom._training.trainer import Trainer


class Callback(Extension):
    """An object that `fit` tells of each event. Override the methods that you need.

    Its state is saved under its class's name, so a renamed class starts afresh in an old run.
    """

    _kind = "callbacks"

    resumes: ClassVar[bool] = False
    """Whether it restores the trainer in `on_start`. If so it starts first and ends last."""

    def state(self) -> Any:
        """Return what to save with the run: plain data and arrays, or None."""
        return None

    def restore(self, state: Any) -> None:
        """Take back what `state` returned, before `on_start`."""

    def on_start(self, trainer: "Trainer") -> None:
        """`fit` has been called, for a new run or a resumed one."""

    def should_stop(self, trainer: "Trainer") -> bool:
        """Return true to end `fit` before the next step."""
        return False

    def on_gradients(self, trainer: "Trainer", gradients: Mapping[str, Array]) -> None:
        """A batch's gradients are ready, by parameter. They can be changed in place."""

    def on_step(self, trainer: "Trainer", loss: float) -> None:
        """A step has been taken."""

    def on_record(self, trainer: "Trainer", record: dict[str, float]) -> None:
        """A record has been added to the history. Figures of your own can go in it."""

    def on_settled(self, trainer: "Trainer") -> None:
        """Every callback has seen the step or epoch, so a save made now resumes exactly."""

    def on_end(self, trainer: "Trainer") -> None:
        """`fit` is ending without an error."""

    def close(self) -> None:
        """`fit` is over, with or without an error."""
