"""The contract for learning while running."""

from typing import Any

from numpy.typing import ArrayLike

from tapeloom._execution.batches import Data
from tapeloom._training.carrying import CarriedState
from tapeloom._training.state import RunState
from tapeloom._training.step import BaseTrainer


class LearningStream:
    """Predicting and training on one signal as it arrives. `Trainer.stream` gives one."""

    def __init__(self, trainer: BaseTrainer, state: RunState, carrier: CarriedState) -> None: ...

    def feed(self, inputs: Data) -> Any:
        """Return the outputs for a chunk, as `Stream.feed` does, and keep it for `learn`."""
        raise NotImplementedError

    def learn(
        self, targets: Data | None = None, *, weights: Data | None = None, mask: Data | None = None
    ) -> float:
        """Take one step on what was fed since the last call, and return its loss.

        `targets` are for the outputs that `feed` gave. If it fails, nothing has changed.
        """
        raise NotImplementedError

    def reset(self, rows: ArrayLike | slice | None = None) -> None:
        """Start some rows afresh, as `Stream.reset` does. With none, drop what is not learned."""
        raise NotImplementedError
