"""Gathering the checks for a distribution, a class or an example, and running them."""

import contextlib
import functools
import inspect
import os
import pickle
import random
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import click
import numpy as np

import tapeloom as tl
from tapeloom.extend import Backend, Component, import_extra, registry, suggest
from tapeloom_plugins import streaming
from tapeloom_plugins.per_class import find_for_class
from tapeloom_plugins.tools.conformance import migrator_checks, training_checks
from tapeloom_plugins.tools.conformance.comparing import ConformanceError, require
from tapeloom_plugins.tools.conformance.example import Example, fresh
from tapeloom_plugins.tools.conformance.guessing import guess
from tapeloom_plugins.tools.conformance.selection import select
from tapeloom_plugins.tools.conformance.surroundings import temporary_folder

_LIBRARIES = tuple(
    f"{Path(file).parent}{os.sep}"
    for file in (tl.__file__, np.__file__, streaming.__file__, __file__)
)


@attrs.frozen(eq=False)
class Check:
    """One property of one thing. Calling it raises `ConformanceError` if that does not hold.

    Attributes:
        subject: What is checked, such as `layers.Dense`.
        example: Its settings and inputs, in words.
        name: The property, such as `gradients`.
    """

    subject: str
    example: str
    name: str
    _run: Callable[[], object]
    _thing: Any = None

    def __str__(self) -> str:
        return f"{self.subject}{self.example}: {self.name}"

    def __call__(self) -> None:
        generators = _global_generators()
        try:
            self._run()
        except (Exception, SystemExit) as error:
            known = isinstance(error, tl.TapeloomError)
            text = str(error) if known else f"It raises {error!r}."
            drawn = [name for name, now in _global_generators().items() if now != generators[name]]
            if drawn and isinstance(error, ConformanceError):
                text = (
                    f"It uses global randomness, from {drawn[0]}, which no seed or checkpoint "
                    "covers. Draw only from the generator handed over, such as call.random."
                )
            place = _raised_at(error) or _defined_at(self._thing)
            raise ConformanceError(f"{self}: {text}{place}") from error


def _global_generators() -> dict[str, object]:
    """Return the state of each generator that the whole process shares."""
    return {"np.random": pickle.dumps(np.random.get_state()), "random": random.getstate()}


def checks(subject: object) -> list[Check]:
    """Return the checks that `check` runs, each a function whose `str` names it.

    Use it with `pytest.mark.parametrize("check", checks(...), ids=str)` for one test each.
    """
    if isinstance(subject, str):
        return list(_for_distribution(subject))
    if isinstance(subject, type):
        found = list(_for_class(subject.__name__, subject, _stated_for(subject)))
        for migrator in migrator_checks.migrators_of(subject):
            run = functools.partial(_migrate, migrator)
            found.append(Check(subject.__name__, "", "migrator runs", run, migrator.step))
        return found
    if not isinstance(subject, Example):
        raise tl.UsageError(
            f"Expected a distribution's name, a class or an Example to check, but got {subject!r}."
        )
    cls = _class_of(subject)
    return list(_for_class(cls.__name__, cls, [subject]))


def check(subject: object) -> None:
    """Check all that a plugin registers, and raise `ConformanceError` with every failure.

    Args:
        subject: The name of a distribution or one given to `tapeloom.register`, a registered
            class, or an `Example` of one.
    """
    __tracebackhide__ = True
    found, failures = checks(subject), []
    for one in found:
        try:
            one()
        except ConformanceError as error:
            if not absent_extra(error):
                failures.append(f"\n- {error}")
    require(not failures, f"{len(failures)} of {len(found)} checks failed:{''.join(failures)}")


def absent_extra(error: BaseException | None) -> str | None:
    """Return the missing optional module that made a check fail, or None if it had another cause.

    A module is optional if it was asked for through `import_extra`, and then the check is skipped.
    A plain import that fails is a mistake in the plugin.
    """
    while error is not None:
        if isinstance(error, ModuleNotFoundError):
            frames = traceback.walk_tb(error.__traceback__)
            if any(frame.f_code is import_extra.__code__ for frame, _ in frames):
                return error.name
        error = error.__cause__
    return None


def _for_distribution(name: str) -> Iterator[Check]:
    provider = re.sub(r"[-_.]+", "-", name).lower()
    plugins = registry.plugins(third_party=provider != "tapeloom")
    own = [plugin for plugin in plugins if plugin.provider == provider]
    if not own:
        raise tl.UsageError(
            f"No distribution called {name!r} is installed with an entry point in the group "
            f"'tapeloom'. {suggest(name, (plugin.provider for plugin in registry.plugins()))}"
        )
    for plugin in own:
        problem = plugin.error or "It implements no hooks."
        loads = functools.partial(require, plugin.provides, problem)
        yield Check(f"plugin {plugin.name}", "", "loading", loads)
    stated, failures = _stated(provider)
    yield from failures
    for kind in dict.fromkeys(kind for plugin in own for kind in plugin.provides):
        for entry in registry.entries(kind, third_party=provider != "tapeloom"):
            if entry.provider == provider and kind not in ("examples", "testing"):
                yield from _for_entry(entry, stated)


def _for_entry(entry: Any, stated: dict[type, list[Example]]) -> Iterator[Check]:
    subject = f"{entry.kind}.{entry.name}"
    try:
        thing = entry.load()
    except tl.PluginError as error:
        yield _failed(subject, "", "loading", error)
        return
    yield Check(subject, "", "loading", functools.partial(_loading, entry, thing))
    if isinstance(thing, tl.Migrator):
        chain = functools.partial(migrator_checks.migrator_chain, thing.subject)
        yield Check(subject, "", "migrator chain", chain)
        yield Check(subject, "", "migrator runs", functools.partial(_migrate, thing), thing.step)
    elif entry.kind == "onnx_exporters" and entry.provider != "tapeloom":
        for cls in _served_elsewhere(entry):
            found = _for_class(subject, cls, _stated_for(cls))
            yield from (attrs.evolve(one, thing=thing) for one in found if "export" in one.name)
    elif entry.kind == "backends" and issubclass(thing, Backend) and thing.installed():
        name = f"{entry.provider}:{entry.name}"
        agreement = functools.partial(training_checks.backend_agreement, name)
        yield Check(subject, "", "backends", agreement, thing)
    elif isinstance(thing, type) and entry.kind != "tasks":
        yield from _for_class(subject, thing, stated.get(thing, []))


def _migrate(migrator: tl.Migrator) -> None:
    cls, examples = migrator.subject, []
    if isinstance(cls, type) and issubclass(cls, Component):
        with contextlib.suppress(ConformanceError):  # The class's own checks report that.
            examples = _stated_for(cls) or guess(cls)
    migrator_checks.migrator_runs(migrator, examples)


def _served_elsewhere(exporter: Any) -> Iterator[type]:
    """Yield the class that an exporter serves, if another distribution provides that class."""
    name = exporter.name.rpartition("/")[2]
    for kind in ("layers", "activations"):
        for entry in registry.entries(kind):
            if entry.name == name and entry.provider != exporter.provider:
                with contextlib.suppress(tl.PluginError):  # Its own loading check reports that.
                    if find_for_class("onnx_exporters", entry.provider, name) is exporter.load():
                        yield entry.load()


def _loading(entry: Any, thing: Any) -> None:
    registry.find(entry.kind, f"{entry.provider}:{entry.name}")
    if entry.kind == "commands":
        require(isinstance(thing, click.Command), f"{thing!r} is not a click command.")


def _for_class(subject: str, cls: type, examples: list[Example]) -> Iterator[Check]:
    if not issubclass(cls, Component | tl.Callback | tl.Source):
        return
    if issubclass(cls, Component):
        chain = functools.partial(migrator_checks.migrator_chain, cls)
        yield Check(subject, "", "migrator chain", chain, cls)
    try:
        examples = examples or guess(cls)
    except ConformanceError as error:
        yield _failed(subject, "", "examples", error, cls)
    for example in examples:
        try:
            selection = select(example, cls)
        except Exception as error:
            yield _failed(subject, str(example), "shapes and dtypes", error, cls)
        else:
            yield from (Check(subject, str(example), k, run, cls) for k, run in selection.items())


def _failed(subject: str, example: str, name: str, error: Exception, thing: object = None) -> Check:
    def fail() -> None:
        raise error

    return Check(subject, example, name, fail, thing)


def _stated(provider: str) -> tuple[dict[type, list[Example]], list[Check]]:
    """Return a distribution's own examples by class, and a failing check for each that raises."""
    stated: dict[type, list[Example]] = {}
    failures = []
    for entry in registry.entries("examples", third_party=provider != "tapeloom"):
        if entry.provider == provider:
            try:
                for example in entry.load()():
                    stated.setdefault(_class_of(example), []).append(example)
            except Exception as error:
                failures.append(_failed(f"examples.{entry.name}", "", "loading", error))
    return stated, failures


def _stated_for(cls: type) -> list[Example]:
    kinds = {kind for plugin in registry.plugins() for kind in plugin.provides}
    for kind in kinds:
        with contextlib.suppress(tl.PluginError):
            return _stated(registry.identify(kind, cls).provider)[0].get(cls, [])
    return []


def _class_of(example: Example) -> type:
    if isinstance(example.component, Component):
        return type(example.component)
    with temporary_folder() as folder:
        return type(fresh(example, folder))


def _raised_at(error: BaseException | None) -> str:
    """Name the innermost line outside Tapeloom's core and NumPy that led to an error."""
    place = ""
    while error is not None:
        for frame in traceback.extract_tb(error.__traceback__):
            importing = frame.name in ("import_module", "resolve_name")
            if not frame.filename.startswith((*_LIBRARIES, "<")) and not importing:
                place = f" See {frame.filename}:{frame.lineno}, in {frame.name}."
        error = error.__cause__
    return place


def _defined_at(thing: Any) -> str:
    try:
        return f" See {inspect.getsourcefile(thing)}:{inspect.getsourcelines(thing)[1]}."
    except (TypeError, OSError):  # Defined in a notebook, or no class at all.
        return ""
