"""Telling a run that was cancelled from one that reached its end."""

from collections.abc import Iterable

import tapeloom as tl
from tapeloom_plugins.training.callbacks.cancellation import Cancellation


def was_cancelled(callbacks: Iterable[tl.Callback]) -> bool:
    """Whether a `Cancellation` among the callbacks has been set."""
    return any(isinstance(each, Cancellation) and each.event.is_set() for each in callbacks)
