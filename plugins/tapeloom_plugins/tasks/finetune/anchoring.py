"""Keeping a model near its original outputs, where a few rows would make it forget the rest.

Without the old data, the outputs on the new rows are all that shows how far a model has moved.
Their *drift* is the mean square of their change, in units of what is allowed. It is held in two
ways. For logits, it is a penalty, which steers training toward changes that mend errors and move
little else. And whenever it exceeds 1, the weights go part of the way back to the original's.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import read_snapshot
from tapeloom_plugins.tasks.finetune.drift import drift_trainer

_PENALTY = 0.25
_MOST_RETREATS = 8


@attrs.frozen(eq=False)
class Anchor(tl.Callback):
    """The callback that limits the drift.

    Attributes:
        drift: A trainer that never steps. Its loss is the drift of a copy of the model.
        rows: The inputs, with the original outputs as targets.
        parts: Each step looks at one row in this many, so that its cost is that of a batch.
        original: The flat weights to go back to.
    """

    drift: tl.Trainer
    rows: tl.Batch
    parts: int
    original: tl.Array

    def state(self) -> bool:
        return True  # It marks the run's checkpoints.

    def on_gradients(self, trainer: tl.Trainer, gradients: Mapping[str, tl.Array]) -> None:
        # Other losses have units of their own, in which no one penalty would suit.
        if all(trainer.losses[name].loss.logits for name in self.drift.losses):
            for name, gradient in self.drift.gradients(self._part(trainer))[1].items():
                gradients[name][...] += trainer.model.backend.xp.asarray(_PENALTY * gradient)

    def on_step(self, trainer: tl.Trainer, loss: float) -> None:
        weights = trainer.model.parameters.flat
        for _ in range(_MOST_RETREATS):
            if (drift := self.drift.evaluate(_OneBatch(self._part(trainer)))["loss"]) <= 1:
                return
            # The outputs are nearly linear in the weights, so a little more than this will do.
            weights += (self.original - weights) * (1 - 0.98 / math.sqrt(drift))

    def _part(self, trainer: tl.Trainer) -> tl.Batch:
        """Give the copy the present weights, and return this step's rows."""
        self.drift.model.parameters.flat[...] = trainer.model.parameters.flat
        start = trainer.progress.steps % self.parts
        return attrs.evolve(self.rows, rows=slice(start, None, self.parts))


@attrs.frozen
class _OneBatch(tl.Source):
    batch: tl.Batch

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        yield self.batch


def anchor_for(
    trainer: tl.Trainer, data: tl.Batch, batch_size: int, folder: str | os.PathLike[str] | None
) -> Anchor | None:
    """Return the callback for a run on few rows, and freeze the trainer's running statistics.

    There is none for many rows, for a model with nothing to forget, or for a run in `folder` that
    began without one.
    """
    found = drift_trainer(trainer, data, batch_size)
    if found is None or (folder and trainer.strategy.lead(lambda: _began_freely(folder))):
        return None
    _freeze_statistics(trainer)
    parts = math.ceil(found.row_count / batch_size)
    return Anchor(found.trainer, found.rows, parts, trainer.model.parameters.flat.copy())


def _began_freely(folder: str | os.PathLike[str]) -> bool:
    with contextlib.suppress(tl.FileError):  # There is no checkpoint yet.
        return Anchor.__name__ not in read_snapshot(folder)["trainer"]["progress"]["callbacks"]
    return False


def _freeze_statistics(trainer: tl.Trainer) -> None:
    """Make batch norms use their stored moments, which a few rows would misrepresent."""
    frozen = trainer.plan.freeze
    names = [p.name for p in trainer.model.graph.parameters if p.statistic and p.name not in frozen]
    if names:  # A plan is read when a trainer is built, so this one is built again in place.
        state = trainer.__getstate__()
        state["arguments"]["plan"] = attrs.evolve(trainer.plan, freeze=(*frozen, *map(str, names)))
        vars(trainer).clear()
        trainer.__setstate__(state)
