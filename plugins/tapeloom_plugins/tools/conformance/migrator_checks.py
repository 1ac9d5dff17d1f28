"""Checks on migrators.

No old file is at hand, and a right migrator may well fail on today's data. So a migrator fails
here only for an error that no contents of a file could have avoided.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

import tapeloom as tl
from tapeloom.extend import describe, registry
from tapeloom_plugins.tools.conformance.comparing import ConformanceError, require
from tapeloom_plugins.tools.conformance.example import Example
from tapeloom_plugins.tools.conformance.rig import Rig

_FROM_WRONG_DATA = (LookupError, TypeError, ValueError, AssertionError)


class _Read(BaseException):
    """A migrator has looked at contents that are not known."""


class _Unknown(dict[str, Any]):
    """A dict that can be written to, but stops the migrator that reads it."""

    def _stop(self, *_: object) -> NoReturn:
        raise _Read

    __getitem__ = __delitem__ = __iter__ = __len__ = __contains__ = __eq__ = __or__ = _stop
    get = pop = popitem = setdefault = copy = keys = values = items = _stop


class _Guessed(dict[str, Any]):
    """A dict that has `filler` under whatever key is demanded of it."""

    def __init__(self, known: dict[str, object], filler: object) -> None:
        super().__init__(known)
        self._filler = filler

    def __missing__(self, key: str) -> Any:
        return self._filler

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def pop(self, key: str, *default: object) -> Any:
        return super().pop(key, *(default or [self._filler]))


def migrator_runs(migrator: tl.Migrator, examples: list[Example]) -> None:
    """A migrator runs, and gives a dict or None. `examples` are of its class as it is today."""
    is_format = isinstance(migrator.subject, str)
    unknown = {"settings": _Unknown(), "arrays": _Unknown(), "holds": "weights"}
    with contextlib.suppress(_Read, _RefusalError):
        _run(migrator, _Unknown() if is_format else unknown)
    errors = []
    for saved in _guesses(examples):
        try:
            return _run(migrator, saved)
        except _RefusalError:
            return None
        except Exception as error:
            if _depends_on_data(error, saved):
                return None
            errors.append(error)
    if errors:
        raise errors[0]
    return None


class _RefusalError(Exception):
    """A migrator has said that it cannot upgrade a file, which it may."""


def _run(migrator: tl.Migrator, saved: dict[str, Any]) -> None:
    try:
        result = migrator.step(saved)
    except tl.TapeloomError as error:
        raise _RefusalError from error
    whole = isinstance(result, dict) and (
        isinstance(migrator.subject, str) or {"settings", "arrays"} <= set(result)
    )
    if not (result is None or whole):
        raise ConformanceError(
            f"It returns {result!r:.60}. Return None, or the whole dict that it was given."
        )


def _guesses(examples: list[Example]) -> Iterator[dict[str, object]]:
    """Yield saved forms of today's class, with a guess for any setting or array that has gone."""
    for example in examples:
        arrays = {}
        if isinstance(example.component, tl.Layer):
            parameters = Rig(example.component, example.inputs).model().parameters
            arrays = {name.removeprefix("layer."): array for name, array in parameters.items()}
        for filler in (2, 0.5):
            yield {
                "settings": _Guessed(describe(example.component)["settings"], filler),
                "arrays": _Guessed(
                    {role: array.copy() for role, array in arrays.items()}, np.ones((4, 4))
                ),
                "holds": "weights",
            }


def _depends_on_data(error: Exception, saved: dict[str, Any]) -> bool:
    """Whether an error may come only from a wrong guess at what an old file holds."""
    if isinstance(error, AttributeError):
        surely_typed = (np, saved, *saved.values(), *saved.get("arrays", {}).values())
        return not any(error.obj is known for known in surely_typed)
    return isinstance(error, _FROM_WRONG_DATA) and not isinstance(error, ConformanceError)


def migrator_chain(subject: Any) -> None:
    """Each earlier version of a class or format has exactly one migrator to the next."""
    counts = collections.Counter(migrator.version for migrator in migrators_of(subject))
    if isinstance(subject, str):
        versions = range(min(counts), max(counts) + 1)
    else:
        versions = range(1, subject.schema_version)
        for version in counts:
            require(
                version in versions,
                f"A migrator leads from version {version} to {version + 1}, but schema_version "
                f"is {subject.schema_version}, so it never runs.",
            )
    for version in versions:
        require(
            counts[version] == 1,
            f"{counts[version] or 'No'} migrators lead from version {version} to {version + 1}. "
            "Older files need exactly one, from tapeloom_migrators.",
        )


def migrators_of(subject: object) -> Iterator[tl.Migrator]:
    """Yield the migrators of a class or format."""
    for entry in registry.entries("migrators"):
        with contextlib.suppress(tl.PluginError):  # Its own check reports that.
            if (migrator := entry.load()).subject == subject:
                yield migrator
