"""Weight averaging."""

from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import checked
from tapeloom_plugins.training.monitoring import copied


@attrs.define
class WeightAveraging(tl.Callback):
    """Keep a running average of the weights, for `Trainer.best_model` and `tapeloom.load`.

    A sample is the weights after an update. The nth gets the share max(1/n, 1 - decay): the
    average is a plain mean at first, so the earliest sample does not outweigh the others.

    Attributes:
        decay: For an exponential average. At 1, all samples count equally.
        start: The first update to sample.
        every: Sample once in this many updates.
    """

    decay: float = 0.99
    start: int = 1
    every: int = 1
    _samples: int = attrs.field(default=0, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.decay != 1:
            checked("decay, unless it is 1,", self.decay, tl.Fraction)
        checked("start", self.start, tl.NonNegative[int])
        checked("every", self.every, tl.Positive[int])

    def state(self) -> dict[str, Any]:
        return {"samples": self._samples}

    def restore(self, state: dict[str, Any]) -> None:
        self._samples = checked("samples", state["samples"], tl.NonNegative[int])

    def on_step(self, trainer: tl.Trainer, loss: float) -> None:
        progress = trainer.progress
        if progress.pending_steps or progress.updates < self.start or progress.updates % self.every:
            return
        parameters = trainer.latest_weights()
        if "average" not in trainer.kept:
            trainer.kept["average"] = copied(parameters)
            self._samples = 0
        self._samples += 1
        share = max(1 / self._samples, 1 - self.decay)
        moving = {name for group in trainer.groups.values() for name in group.parameters}
        moving |= {str(p.name) for p in trainer.model.graph.parameters if p.statistic}
        for name, average in trainer.kept["average"].items():
            if name in moving:
                average += share * (parameters[name] - average)
            else:  # A constant may be infinite, as in an attention mask, and ∞ - ∞ is NaN.
                average[...] = parameters[name]
