"""The context of a forward or backward pass, which Ctrl-C cannot leave half undone."""

import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

_Change: TypeAlias = Callable[[object], Any]

# NumPy keeps its handling of errors in a context variable. `np.errstate` sets it too, but cannot
# put it back after Ctrl-C on the way in or out.
_silenced = contextvars.Context()
_silenced.run(np.seterr, all="ignore")
((_ERROR_STATE, _SILENT),) = _silenced.items()


class PassContext:
    """A context for `Backend.running`, in which NumPy's warnings are off and a setting may differ.

    Args:
        change: Changes the setting. It is given a key that stands for this pass.
        undo: Puts the setting back, given the same key. After Ctrl-C it may follow an unfinished
            `change`, or be called again.
    """

    def __init__(self, change: _Change = id, undo: _Change = id) -> None:
        # Ctrl-C can keep `__exit__` from starting, but a generator that is dropped is closed.
        self._halves = _around_pass(change, undo)

    def __enter__(self) -> None:
        next(self._halves)

    def __exit__(self, *_: object) -> None:
        next(self._halves, None)


def _around_pass(change: _Change, undo: _Change) -> Iterator[None]:
    key, before = object(), _ERROR_STATE.get()
    try:
        _ERROR_STATE.set(_SILENT)
        change(key)
        yield
        undo(key)
        _ERROR_STATE.set(before)
    except BaseException:  # Unlike `finally`, this also covers Ctrl-C in the two lines above.
        if before is not _SILENT:  # An inner pass may be dropped after the outer one has ended.
            _ERROR_STATE.set(before)
        undo(key)
        raise
