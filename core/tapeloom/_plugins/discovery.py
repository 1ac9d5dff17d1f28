"""Loading plugins one at a time, so that a broken one costs only its own features."""

import contextlib
import inspect
import os
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import pluggy

from tapeloom._base.errors import PluginError, suggest
from tapeloom._base.forks import delaying_forks
from tapeloom._base.pickling import Picklable
from tapeloom._plugins import hooks as _hooks

if TYPE_CHECKING:
    from importlib import metadata

BUILT_IN = "tapeloom"
BASES: dict[str, type] = {}
"""The base class of each kind of thing, filled in as the bases are defined."""


@attrs.frozen
class Lazy:
    """A reference, `"package.module:name"`, that is imported on first use."""

    target: str


class Extension(Picklable):
    """The base of what plugins register. Each family names its hook in `_kind`."""

    __slots__ = ()

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "_kind" in vars(cls):
            BASES[vars(cls)["_kind"]] = cls


@attrs.define(eq=False)
class Plugin:
    """One entry point or registered object: what it provides, or why it failed."""

    name: str
    provider: str
    version: str = ""
    provides: dict[str, dict[str, Any]] = attrs.Factory(dict)
    error: str | None = None

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Record any failure in the block against this plugin alone."""
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # SystemExit and its like must not end the host.
            self.provides, self.error = {}, f"{type(error).__name__}: {error}"
            if os.environ.get("TAPELOOM_STRICT_PLUGINS", "0") not in ("", "0"):
                raise PluginError(f"Plugin {self.name!r} failed: {self.error}") from error


def canonical(distribution: str) -> str:
    """Spell a distribution's name as package indexes do."""
    return re.sub(r"[-_.]+", "-", distribution).lower()


def resolve(kind: str, name: str, thing: object) -> Any:
    """Import `thing` if it is lazy, and check that it belongs to its kind."""
    if isinstance(thing, Lazy):
        with delaying_forks():
            thing = pkgutil.resolve_name(thing.target)
    base = BASES.get(kind)
    if base is not None:
        if kind == "migrators":
            fits = isinstance(thing, base)
        else:
            fits = isinstance(thing, type) and issubclass(thing, base)
        if not fits:
            raise TypeError(f"tapeloom_{kind} gave {thing!r} for {name!r}, not a {base.__name__}")
    return thing


class Loader:
    """Turns entry points and plugin objects into `Plugin` records."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("tapeloom")
        self._manager.add_hookspecs(_hooks)
        self._declared: set[int] = set()

    def load(self, distributions: Iterable["metadata.Distribution"]) -> list[Plugin]:
        """Load the `tapeloom` entry points of `distributions`, in a fixed order."""
        setting = os.environ.get("TAPELOOM_DISABLE_PLUGINS", "")
        disabled = {canonical(name.strip()) for name in setting.split(",")}
        points: dict[tuple[str, str], tuple[Plugin, metadata.EntryPoint]] = {}
        seen: set[str] = set()
        for distribution in distributions:
            # Unreadable metadata of an unrelated package is not ours to report.
            with contextlib.suppress(Exception):
                provider, version = canonical(distribution.name), distribution.version
                if provider not in seen:  # Of several copies, Python imports the first.
                    seen.add(provider)
                    for point in distribution.entry_points.select(group="tapeloom"):
                        points[provider, point.name] = Plugin(point.name, provider, version), point
        ordered = [points[key] for key in sorted(points)]
        imported = []
        for plugin, point in ordered:
            everything = "*" in disabled and plugin.provider != BUILT_IN
            if everything or disabled & {canonical(plugin.name), plugin.provider}:
                plugin.error = "disabled by TAPELOOM_DISABLE_PLUGINS"
                continue
            with plugin.isolated():
                implementation = point.load()
                self.declare(implementation)
                imported.append((plugin, implementation))
        # A second round, because a plugin may implement a hook that a later one declares.
        for plugin, implementation in imported:
            with plugin.isolated():
                plugin.provides = self.collect(implementation)
                marked = [n for n in dir(implementation) if n.lower().startswith("tapeloom_")]
                if not plugin.provides and not marked:
                    raise PluginError(
                        f"{implementation!r} has no hook. If that is not {plugin.provider}'s "
                        "module, but a file of the same name that hides it, rename the file."
                    )
        return [plugin for plugin, _ in ordered]

    def declare(self, implementation: object) -> None:
        """Check the interface version, and add any hooks of the plugin's own."""
        needed = getattr(implementation, "TAPELOOM_API", 1)
        if needed > _hooks.PLUGIN_API:
            raise PluginError(
                f"it needs plugin API {needed}, and this Tapeloom has {_hooks.PLUGIN_API}. "
                "Upgrade Tapeloom."
            )
        specifications = getattr(implementation, "TAPELOOM_HOOKSPECS", None)
        if specifications is not None and id(specifications) not in self._declared:
            self._manager.add_hookspecs(specifications)
            self._declared.add(id(specifications))

    def collect(self, implementation: object) -> dict[str, dict[str, Any]]:
        """Call the hooks of this plugin alone, and return what they give by kind."""
        manager = self._manager
        known = [name for name, hook in vars(manager.hook).items() if hook.has_spec()]
        try:
            manager.register(implementation, "candidate")
            hooks = {hook.name: hook for hook in manager.get_hookcallers(implementation) or []}
            for name in dir(implementation):
                if name.startswith("tapeloom_") and _is_unmarked(getattr(implementation, name)):
                    raise PluginError(f"{name} lacks the @tapeloom.hookimpl decorator.")
            try:
                manager.check_pending()
            except pluggy.PluginValidationError:
                name = next(name for name in hooks if name not in known)
                raise PluginError(f"there is no hook {name!r}. {suggest(name, known)}") from None
            return {
                name.removeprefix("tapeloom_"): _checked(name, (hook() or [{}])[0])
                for name, hook in hooks.items()
                if name in known
            }
        finally:
            manager.unregister(name="candidate")


def _is_unmarked(attribute: object) -> bool:
    marks = ("tapeloom_impl", "tapeloom_spec")
    return inspect.isroutine(attribute) and not any(hasattr(attribute, mark) for mark in marks)


def _checked(hook: str, result: object) -> dict[str, object]:
    if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
        raise TypeError(f"{hook} must return a dict from names to things, but gave {result!r}")
    for name, thing in result.items():
        if not name or ":" in name:
            raise ValueError(f"{hook} gave the name {name!r}, which is empty or has a colon")
        if not isinstance(thing, Lazy):
            resolve(hook.removeprefix("tapeloom_"), name, thing)
    return dict(result)
