"""Finding registered things by name: the program's own, built-ins, and only then installed ones."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import attrs

from tapeloom._base.errors import PluginError, TapeloomError, UsageError, suggest
from tapeloom._base.forks import delaying_forks
from tapeloom._plugins.discovery import BUILT_IN, Lazy, Loader, Plugin, canonical, resolve


@attrs.frozen
class Entry:
    """One registered thing."""

    kind: str
    name: str
    provider: str
    reference: Any

    def load(self) -> Any:
        """Return the thing, importing it if it was registered lazily."""
        try:
            return resolve(self.kind, self.name, self.reference)
        except (PluginError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise PluginError(
                f"{self.name!r} from {self.provider} failed to load "
                f"({type(error).__name__}: {error}). Repair or reinstall {self.provider}."
            ) from error

    def goes_by(self, name: str) -> bool:
        """Whether `name` is this entry's, as "cross_entropy" is `CrossEntropy`'s."""
        return self.name.replace("_", "").lower() == name.replace("_", "").lower()

    def holds(self, thing: type) -> bool:
        """Whether this entry is `thing`, found out without importing anything."""
        if not isinstance(self.reference, Lazy):
            return self.reference is thing
        module, _, name = str(self.reference.target).partition(":")
        if (module, name) == (thing.__module__, thing.__qualname__):
            return True
        return getattr(sys.modules.get(module), "__dict__", {}).get(name) is thing  # A re-export.


def _listed(kind: str, plugins: list[Plugin], seen: set[object]) -> list[Entry]:
    """Return the entries not yet `seen`. A distribution may offer one thing by two routes."""
    entries = []
    for plugin in plugins:
        for name, reference in plugin.provides.get(kind, {}).items():
            # A hook may make its functions and instances anew in each call.
            key = plugin.provider, name, isinstance(reference, type | Lazy) and reference
            if key not in seen:
                seen.add(key)
                entries.append(Entry(kind, name, plugin.provider, reference))
    return entries


def _calling_module() -> str:
    """Name the nearest caller that is neither the core nor a method that attrs wrote."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module: str = frame.f_globals.get("__name__", "")
        is_generated = frame.f_code.co_filename.startswith("<attrs")
        if module.partition(".")[0] != BUILT_IN and not is_generated:
            return module
        frame = frame.f_back
    return ""


class Registry:
    """Everything that plugins provide, by kind (a hook's name less `tapeloom_`) and name."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loader = Loader()
        self._built_in: list[Plugin] | None = None
        self._installed: list[Plugin] | None = None
        self._registered: dict[str, Plugin] = {}
        self._settled: dict[tuple[str, Any], Any] = {}  # Built-ins, until the next `register`.

    def register(self, plugin: object, name: str) -> None:
        """Add an object or module with hook implementations, replacing any of that `name`.

        Its names win over the built-ins'. Files record `name` as the provider, so register it
        again before loading them.
        """
        if not isinstance(name, str) or canonical(name) in ("", BUILT_IN):
            raise UsageError(f"{name!r} cannot be a plugin's name. Choose one such as 'notebook'.")
        with delaying_forks(), self._lock:
            self.plugins(third_party=False)
            try:
                self._loader.declare(plugin)
                try:
                    provides = self._loader.collect(plugin)
                except PluginError:  # It may implement a hook that an installed plugin declares.
                    self.plugins()
                    provides = self._loader.collect(plugin)
            except Exception as error:
                raise PluginError(f"Plugin {name!r} cannot be registered: {error}") from error
            self._registered[canonical(name)] = Plugin(name, canonical(name), provides=provides)
            self._settled.clear()

    def unregister(self, name: str) -> None:
        """Remove a plugin that `register` added."""
        self._registered.pop(canonical(name), None)

    def plugins(self, *, third_party: bool = True) -> list[Plugin]:
        """Return the plugins, failed ones included, loading them if need be."""
        with delaying_forks(), self._lock:
            from importlib import metadata  # It takes as long to import as half of the core.

            if self._built_in is None:
                self._built_in = self._loader.load(metadata.distributions(name=BUILT_IN)) or None
            if self._built_in is None:
                raise PluginError(
                    "Tapeloom finds its built-ins through the entry points in its package's "
                    "metadata, which is missing. Install it with pip. In a frozen app, include "
                    "its dist-info folder and all of tapeloom_plugins."
                )
            if not third_party:
                return list(self._built_in)
            if self._installed is None:
                self._installed = []  # A plugin may look things up while it is imported.
                try:
                    others = filter(_is_third_party, metadata.distributions())
                    self._installed = self._loader.load(others)
                except BaseException:
                    self._installed = None
                    raise
            return [*self._built_in, *self._registered.values(), *self._installed]

    def entries(self, kind: str, *, third_party: bool = True) -> Iterator[Entry]:
        """Yield the things of a kind. Third parties load only if iteration reaches them."""
        if not third_party:
            return iter(_listed(kind, self.plugins(third_party=False), set()))
        return itertools.chain.from_iterable(self._tiers(kind))

    def find(self, kind: str, name: str) -> Any:
        """Return the thing called `name`, or `"provider:name"`."""
        if (kind, name) in self._settled:
            return self._settled[kind, name]
        provider, _, wanted = name.rpartition(":")
        provider = canonical(provider)
        for tier in self._tiers(kind):
            claims = [e for e in tier if e.goes_by(wanted) and provider in ("", e.provider)]
            if len({entry.provider for entry in claims}) == 1:  # One plugin's own spellings.
                claims = [entry for entry in claims if entry.name == wanted] or claims
            if any(other.load() is not claims[0].load() for other in claims[1:]):
                listed = " and ".join(f"'{entry.provider}:{entry.name}'" for entry in claims)
                raise PluginError(f"{name!r} is claimed by {listed}. Use one of those full names.")
            if claims:
                thing = claims[0].load()
                if claims[0].provider == BUILT_IN:
                    self._settled[kind, name] = thing
                return thing
        raise self._missing(kind, provider, wanted)

    def _find_for_caller(self, kind: str, name: str, exempt: tuple[str, ...] = ()) -> object:
        """Like `find`, but built-in plugins other than the `exempt` modules get built-ins first.

        Otherwise a program's own `RMSNorm` would change what an imported ONNX file computes.
        """
        if self._registered and (kind, name) not in self._settled:
            caller = _calling_module()
            is_built_in = caller.startswith("tapeloom_plugins.") and not caller.startswith(exempt)
            if is_built_in and any(e.goes_by(name) for e in self.entries(kind, third_party=False)):
                name = f"{BUILT_IN}:{name}"
        return self.find(kind, name)

    def identify(self, kind: str, thing: type) -> Entry:
        """Return the entry under which a class is registered."""
        if (kind, thing) in self._settled:
            return self._settled[kind, thing]  # type: ignore[no-any-return]
        # A built-in stays one under a second name, so that its files need no plugin.
        for entry in itertools.chain(self.entries(kind, third_party=False), self.entries(kind)):
            if entry.holds(thing):
                if entry.provider == BUILT_IN:
                    self._settled[kind, thing] = entry
                return entry
        raise PluginError(
            f"{thing.__qualname__} is not registered, so a file could not name it. Return it from "
            f"a tapeloom_{kind} hook, in an installed plugin or one given to tapeloom.register."
        )

    def namespace(self, kind: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
        """Return `__getattr__` and `__dir__` for a module that shows one kind."""

        def attribute(name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            try:
                return self._find_for_caller(kind, name)
            except UsageError as error:
                raise _UnknownAttributeError(str(error)) from None

        return attribute, lambda: sorted({entry.name for entry in self.entries(kind)})

    def _tiers(self, kind: str) -> Iterator[list[Entry]]:
        seen: set[object] = set()
        yield _listed(kind, list(self._registered.values()), seen)
        yield _listed(kind, self.plugins(third_party=False), seen)
        self.plugins()
        yield _listed(kind, self._installed or [], seen)

    def _missing(self, kind: str, provider: str, name: str) -> TapeloomError:
        plugins = [plugin for plugin in self.plugins() if provider in ("", plugin.provider)]
        failures = "".join(
            f" Plugin {plugin.name!r} did not load: {plugin.error}"
            for plugin in plugins
            if plugin.error
        )
        if provider:
            remedy = "Upgrade or repair it." if plugins else "Install or register it."
            return PluginError(
                f"{name!r} ({kind}) comes from the distribution {provider!r}, "
                f"which does not provide it here. {remedy}{failures}"
            )
        names = [entry.name for entry in self.entries(kind)]
        return UsageError(
            f"There is no {name!r} among the {kind}. {suggest(name, names)}{failures}"
        )


class _UnknownAttributeError(TapeloomError, AttributeError):
    """Lets `hasattr` work on a namespace."""


def _is_third_party(distribution: Any) -> bool:
    try:
        # Reading a name parses all the metadata, so look at the entry points first.
        offers = distribution.entry_points.select(group="tapeloom")
        return bool(offers) and canonical(distribution.name) != BUILT_IN
    except Exception:
        return False


registry = Registry()
"""The process's registry: `find(kind, name)`, `entries(kind)`, `plugins()`, `unregister(name)`."""
register = registry.register
"""`register(plugin, name)` adds an object with hooks. Files record `name` as its distribution."""
