"""What checks need from the machine: a folder, and the backends that can run."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import tapeloom as tl
from tapeloom.extend import registry


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield an empty folder, and remove it afterwards."""
    with tempfile.TemporaryDirectory(prefix="tapeloom-", ignore_cleanup_errors=True) as name:
        yield Path(name)


@contextlib.contextmanager
def other_backends() -> Iterator[list[str]]:
    """Yield the names of the backends, besides NumPy, that a model could get by default."""
    classes = {e.name: e.load() for e in registry.entries("backends", third_party=False)}
    with warnings.catch_warnings():
        # Falling back to a component's own code is slower, but it is not wrong.
        warnings.simplefilter("ignore", tl.TapeloomWarning)
        yield [
            name
            for name, cls in classes.items()
            if name != "numpy" and cls.priority is not None and cls.installed()
        ]
