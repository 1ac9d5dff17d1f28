"""The context of a forward or backward pass, which Ctrl-C cannot leave half undone."""

import contextvars
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

_Change: TypeAlias = Callable[[object], object]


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
    # `with` would not put NumPy's settings back after Ctrl-C on the way in or out.
    before, silence = contextvars.copy_context(), np.errstate(all="ignore")
    try:
        silence.__enter__()
        change(silence)
        yield
        undo(silence)
        _leave(silence)
    except BaseException:  # Unlike `finally`, this also covers Ctrl-C in the lines above.
        # An inner pass may be dropped after the outer one has ended.
        if set((settings := before.run(np.geterr)).values()) != {"ignore"}:
            np.seterr(**settings)
        undo(silence)
        raise


def _leave(silence: np.errstate) -> None:
    try:
        silence.__exit__(None, None, None)
    except ValueError:  # The pass began in another thread, whose settings are its own.
        return
