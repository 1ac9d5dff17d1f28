"""How far a run has come, and what it has recorded."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import NonNegative, checked
from tapeloom._model.descriptions import Show
from tapeloom._plugins.services import service


class History(Picklable, list[dict[str, float]]):
    """Records of `step`, `epoch`, `loss`, metrics, and `validation_` versions of the figures."""

    def column(self, key: str) -> list[float]:
        """Return one figure from every record that has it."""
        return [record[key] for record in self if key in record]

    def __str__(self) -> str:
        return service(Show)(self, html=False)

    def _repr_html_(self) -> str:
        return service(Show)(self, html=True)


def _as_history(records: Iterable[dict[str, float]]) -> History:
    return History(dict(record) for record in records)


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Progress(Picklable):
    """The counters and small state of a run.

    Attributes:
        steps: Batches trained on.
        updates: Optimizer updates: fewer than `steps` when gradients accumulate.
        epochs: Finished epochs.
        position: Batches taken in the present epoch.
        first_batch: A hash of that epoch's first batch, if only skipping can resume the source.
        limits_from: The counts of epochs and steps from which `fit`'s limits count.
        history: What `fit` has recorded.
        totals: The sum and then the weight of each loss and metric, since the last record.
        pending_steps: Batches in the accumulated gradient.
        pending_weight: Their total weight.
        schedule: The schedule's state.
        data: The identity of the data that `fit` was last given.
        callbacks: The state of its callbacks when it last ended.
    """

    steps: int = 0
    updates: int = 0
    epochs: int = 0
    position: int = 0
    history: History = attrs.field(factory=History, converter=_as_history)
    totals: list[float] = attrs.Factory(list)
    pending_steps: int = 0
    pending_weight: float = 0.0
    schedule: dict[str, object] = attrs.Factory(dict)
    data: dict[str, object] | None = None
    callbacks: dict[str, object] = attrs.Factory(dict)
    first_batch: str | None = None
    limits_from: tuple[int, int] = (0, 0)

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Progress":
        """Return a checked copy of the progress in a snapshot."""
        progress = cls(**copy.deepcopy(dict(saved)))
        for name in ("steps", "updates", "epochs", "position", "pending_steps"):
            checked(name, getattr(progress, name), NonNegative[int])
        numbers = [total for total in progress.totals if not isinstance(total, np.ndarray)]
        checked("totals", [progress.pending_weight, *numbers], tuple[float, ...])
        progress.totals = list(progress.totals)
        epochs, steps = checked("limits_from", progress.limits_from, tuple[NonNegative[int], ...])
        progress.limits_from = epochs, steps
        if progress.data is not None:
            progress.data = {"training": None, "validation": None} | progress.data
        progress.schedule, progress.callbacks = dict(progress.schedule), dict(progress.callbacks)
        return progress
