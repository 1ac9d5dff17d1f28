"""Telling the user, once, that a recurrence runs as a Python loop."""

import inspect
import warnings
from collections.abc import Callable, Iterable

import tapeloom as tl
from tapeloom_plugins.formulas.contracts import Recurring, is_built_in

_told: set[tuple[type, str]] = set()


def note_python_loops(sites: Iterable[tl.Site], reason: Callable[[tl.Site], str]) -> None:
    """Warn about each kind of cell or scan among `sites`, at the user's line that runs it."""
    for site in sites:
        layer = site.node.layer
        if not isinstance(layer, tl.Cell | Recurring) or not site.inputs[0].size:
            continue
        if (key := (type(layer), site.node.name)) not in _told:
            _told.add(key)
            modules = (frame.frame.f_globals.get("__name__", "") for frame in inspect.stack(0))
            level = next((at for at, k in enumerate(modules) if not k.startswith("tapeloom")), 0)
            code = getattr(type(layer), "step", tl.Cell.step).__code__
            is_ours = is_built_in(type(layer))
            where = (
                "" if is_ours else f", whose step is at {code.co_filename}:{code.co_firstlineno},"
            )
            message = (
                f"{site.node}{where} runs on NumPy, which is many times slower: {reason(site)}."
            )
            warnings.warn(message, tl.TapeloomWarning, stacklevel=level + 1)
