"""Stopping a run from another thread."""

import threading

import attrs

import tapeloom as tl


@attrs.define
class Cancellation(tl.Callback):
    """End `fit` after the steps in hand, once `event` is set or `cancel` is called."""

    event: threading.Event = attrs.Factory(threading.Event)

    def cancel(self) -> None:
        """Ask for the stop. Safe from any thread."""
        self.event.set()

    def should_stop(self, trainer: tl.Trainer) -> bool:
        return self.event.is_set()
