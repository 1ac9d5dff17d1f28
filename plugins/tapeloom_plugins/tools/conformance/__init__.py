"""Conformance checks, which `tapeloom.testing` and `tapeloom check` give to plugin authors."""

from collections.abc import Mapping

import tapeloom as tl
from tapeloom.extend import hookspec


class _Hooks:
    @hookspec
    def tapeloom_examples(self) -> Mapping[str, object] | None:
        """Functions that return `Example` objects for things that the plugin registers."""

    @hookspec
    def tapeloom_testing(self) -> Mapping[str, object] | None:
        """The contents of `tapeloom.testing`."""


TAPELOOM_HOOKSPECS = _Hooks


@tl.hookimpl
def tapeloom_testing() -> dict[str, tl.Lazy]:
    return {
        "ConformanceError": tl.Lazy(f"{__name__}.comparing:ConformanceError"),
        "Example": tl.Lazy(f"{__name__}.example:Example"),
        "Values": tl.Lazy(f"{__name__}.example:Values"),
        "check": tl.Lazy(f"{__name__}.suite:check"),
        "checks": tl.Lazy(f"{__name__}.suite:checks"),
    }


@tl.hookimpl
def tapeloom_examples() -> dict[str, tl.Lazy]:
    return {
        "layers": tl.Lazy(f"{__name__}.built_in_examples:layers"),
        "training": tl.Lazy(f"{__name__}.built_in_examples:training"),
        "files": tl.Lazy(f"{__name__}.built_in_examples:files"),
    }


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {"check": tl.Lazy(f"{__name__}.command:check")}
