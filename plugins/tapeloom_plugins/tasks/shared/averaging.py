"""Growing averages: running averages of the weights over the last `share` of the run so far.

The window grows with the run, so the average is a good result at whichever step the run stops.
There are two forms, which start at different steps and round differently. A saved run resumes
bit for bit only with the form that it began with, so text and tables each keep their own.
"""

from collections.abc import Mapping

import tapeloom as tl
from tapeloom_plugins.training.callbacks.averaging import WeightAveraging
from tapeloom_plugins.training.monitoring import copied

_UPDATES_PER_SAMPLE = 4


class GrowingAverage(WeightAveraging):
    """The form for text: `WeightAveraging` with a decay that follows the window."""

    def __init__(self, share: float) -> None:
        super().__init__(every=_UPDATES_PER_SAMPLE)
        self._share = share

    def on_step(self, trainer: tl.Trainer, loss: float) -> None:
        if self._share:
            self.decay = 1 - 1 / max(1.0, _window(trainer, self._share))
            super().on_step(trainer, loss)


def average_weights(trainer: tl.Trainer, share: float) -> None:
    """Update the form for tables, after a step. It starts once the window exceeds one sample."""
    if (window := _window(trainer, share)) <= 1 or trainer.progress.updates % _UPDATES_PER_SAMPLE:
        return
    live = trainer.latest_weights()
    if "average" not in trainer.kept:
        trainer.kept["average"] = copied(live)
    for name, average in trainer.kept["average"].items():
        average += (live[name] - average) / window


def averaged_weights(trainer: tl.Trainer) -> Mapping[str, tl.Array]:
    """Return the average, or the live weights if averaging has not started."""
    return trainer.kept.get("average") or trainer.latest_weights()


def _window(trainer: tl.Trainer, share: float) -> float:
    """Return the length of the window, in samples."""
    return share * trainer.progress.updates / _UPDATES_PER_SAMPLE
