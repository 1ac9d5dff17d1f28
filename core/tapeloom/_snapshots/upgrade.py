"""Bringing a stored snapshot up to today's versions, by running migrators over its sections."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from tapeloom._base.errors import FileError, UsageError
from tapeloom._plugins.services import service
from tapeloom._snapshots.sections import Snapshot


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Report content of the wrong form as a fault of the file."""
    try:
        yield
    except UsageError as error:
        raise FileError(f"The saved content is not valid: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise FileError(f"The saved content is not valid: {error!r:.300}.") from error
    except MemoryError as error:
        raise FileError("The saved content asks for more memory than there is.") from error


def upgrade(snapshot: Snapshot, *, optimizer: bool = True) -> Snapshot:
    """Return a snapshot with its layout, its layers and its `optimizer` at today's versions.

    A model that only predicts leaves the optimizer out, and so does without its plugin.
    """
    with well_formed():
        return service(Upgrade)(snapshot, optimizer)


class Upgrade(Protocol):
    def __call__(self, snapshot: Snapshot, optimizer: bool) -> Snapshot: ...
