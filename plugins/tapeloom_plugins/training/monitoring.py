"""Watching one figure of the history, such as the validation loss, for its best value."""

import math
import re
from collections.abc import Mapping

import attrs

import tapeloom as tl
from tapeloom.extend import suggest

_BETTER_HIGH = re.compile(
    r"(accuracy|precision|recall|(?<![a-z])(acc|auc|auroc|f1|r2|iou|dice|reward))(_?score)?$", re.I
)


def monitored(record: Mapping[str, float], monitor: str, watcher: str, advice: str = "") -> float:
    """Return the figure named `monitor`. If the record lacks it, the error names `watcher`."""
    if monitor not in record:
        problem = f"{watcher} monitors {monitor!r}, which is not recorded."
        raise tl.UsageError(" ".join(filter(None, [problem, advice, suggest(monitor, record)])))
    return record[monitor]


def sign_of(monitor: str, best: str | None) -> int:
    """Return the factor, 1 or -1, that turns a figure into a score for which lower is better.

    `best` is "lowest" or "highest". If it is None, the last word of the figure's name decides.
    """
    highest = best == "highest" if best else bool(_BETTER_HIGH.search(monitor))
    return -1 if highest else 1


def copied(weights: Mapping[str, tl.Array]) -> dict[str, tl.Array]:
    """Return a copy of the weights for `trainer.kept`, which further training leaves alone."""
    return {name: array.copy() for name, array in weights.items()}


@attrs.define
class ScoreKeeper(tl.Callback):
    """A base for callbacks that remember the lowest score, and count the records since it."""

    # Pickles hold these two names.
    _score: float = attrs.field(default=math.inf, init=False, repr=False)
    _waited: int = attrs.field(default=0, init=False, repr=False)

    def _observe(self, score: float, margin: float = 0.0) -> bool:
        """Count a record, and return whether `score` beats the lowest by more than `margin`."""
        if score < self._score - margin:
            self._score, self._waited = score, 0
            return True
        self._waited += 1
        return False

    def _out_of_patience(self, patience: int | None) -> bool:
        """Whether `patience` records in a row have brought no new best. None waits for ever."""
        return patience is not None and self._waited >= patience
