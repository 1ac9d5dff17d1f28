"""The errors and the warning that Tapeloom raises."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any

from tapeloom._base.forks import delaying_forks


class TapeloomError(Exception):
    """The base of every error that Tapeloom raises."""


class UsageError(TapeloomError, ValueError):
    """A setting, name, shape or value is not what was expected."""


class ArgumentsError(UsageError, TypeError):
    """A component was given a setting that it does not have, or lacks one that it needs."""


class TooLargeError(UsageError, MemoryError):
    """A size needs more memory than there is."""


class MissingMethodError(TapeloomError, NotImplementedError):
    """A subclass leaves out a method that its contract needs."""


class NonFiniteError(TapeloomError, ArithmeticError):
    """A step gave a NaN or infinite loss or gradient. No state was changed."""


class FileError(TapeloomError):
    """A file could not be read or written. Stored data is as it was."""


class PluginError(TapeloomError):
    """A plugin or an extra is missing, broken or ambiguous."""


class TapeloomWarning(UserWarning):
    """Work carries on, but not quite as asked."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choices closest to `name`."""
    choices = sorted(set(choices))
    folded = {choice.lower(): choice for choice in choices}
    if close := [folded[key] for key in difflib.get_close_matches(name.lower(), folded, 3, 0.5)]:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    listed = ", ".join(map(repr, choices[:12])) + (", ..." if len(choices) > 12 else "")
    return f"Choose from {listed}." if choices else "There is nothing to choose from."


def import_extra(module: str, extra: str, feature: str) -> Any:
    """Import an optional dependency, or say in one sentence how to install it."""
    try:
        with delaying_forks():
            return importlib.import_module(module)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError)
        raise PluginError(
            f"{feature} needs {module}{'' if absent else f', which failed to import ({error})'}: "
            f"install it with `pip install 'tapeloom[{extra}]'`."
        ) from error
