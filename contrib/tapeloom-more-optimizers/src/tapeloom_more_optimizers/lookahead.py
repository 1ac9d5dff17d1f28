"""Lookahead (Zhang and others, 2019)."""

from collections.abc import Sequence
from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class Lookahead(tl.Optimizer):
    """Another optimizer, pulled back towards a set of slow weights once in `steps` updates.

    Then slow ← slow + `share`·(w - slow), and w ← slow.

    Attributes:
        inner: The optimizer that takes the steps.
        lr: The rate that `inner` is handed, which groups and schedules act on. By default its own.
    """

    inner: tl.Optimizer = attrs.field(default="adam", converter=tl.Optimizer.resolve)
    steps: tl.Positive[int] = 5
    share: tl.Positive[float] = 0.5
    lr: tl.NonNegative[float] = attrs.field(
        default=attrs.Factory(lambda self: self.inner.lr, takes_self=True), kw_only=True
    )

    def check(self) -> None:
        if self.share > 1:
            raise tl.UsageError(f"Lookahead's share must be at most 1, but got {self.share}.")
        if isinstance(self.inner, Lookahead):
            raise tl.UsageError("Lookahead keeps one set of slow weights, so it cannot be nested.")

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return self.inner.start(xp, parameter) | {"slow_weights": xp.zeros_like(parameter)}

    def start_shared(self, xp: Any) -> dict[str, tl.Array]:
        return self.inner.start_shared(xp)

    def update_shared(self, shared: dict[str, tl.Array], updates: Sequence[tl.Update]) -> None:
        self.inner.update_shared(shared, updates)

    def update(self, update: tl.Update) -> None:
        slow = update.state["slow_weights"]
        if update.count == 1:  # Weights may have been loaded since `start`.
            slow[...] = update.parameter
        self.inner.update(update)
        if update.count % self.steps == 0:
            slow += self.share * (update.parameter - slow)
            update.parameter[...] = slow

    def follow_weights(self, update: tl.Update, before: tl.Array) -> None:
        self.inner.follow_weights(update, before)
        was_set = update.parameter != before
        update.xp.copyto(update.state["slow_weights"], update.parameter, where=was_set)

    def for_use(self, update: tl.Update) -> tl.Array:
        return self.inner.for_use(update)
