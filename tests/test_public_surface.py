"""Public names, signatures, hooks and flags are pinned, so that a break is always deliberate.

After a deliberate change, `python tests/test_public_surface.py` records the surface again and
rewrites the stubs that show the built-ins to type checkers.
"""

import ast
import difflib
import inspect
import subprocess
import sys
import typing
from importlib import metadata
from pathlib import Path

import pytest

import tapeloom as tl
from tapeloom import extend
from tapeloom._plugins import hooks as core_hooks
from tapeloom.extend import registry
from tapeloom_plugins.command_line.program import program

RECORD = Path(__file__).with_name("public_surface.txt")
NAMESPACES = [name for name in tl.__all__ if inspect.ismodule(getattr(tl, name))]
STUB_HEADING = "# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.\n"
ADVICE = "If this is deliberate, run `python tests/test_public_surface.py`."


def built_ins(kind):
    return sorted(registry.entries(kind, third_party=False), key=lambda entry: entry.name)


def literal(value):
    """Spell a default alike on every version of Python and of the libraries."""
    parts = value if isinstance(value, tuple) else [value]
    plain = all(type(part) in (bool, int, float, str, type(None)) for part in parts)
    return repr(value) if plain or isinstance(value, extend.Component) else "..."


class Unquoted(str):
    __repr__ = str.__str__


def signature(thing):
    parameters = [
        inspect.Parameter(
            one.name,
            one.kind,
            default=one.empty if one.default is one.empty else Unquoted(literal(one.default)),
        )
        for one in inspect.signature(thing).parameters.values()
        if one.name != "self"
    ]
    return str(inspect.Signature(parameters))


def ours(thing):
    return getattr(thing, "__module__", "").startswith("tapeloom")


def members(label, cls):
    """Yield what `cls` and its bases define, less what a base that is exported shows."""
    exported = [getattr(module, name) for module in (tl, extend) for name in module.__all__]
    owners = [b for b in cls.__mro__ if ours(b) and (b is cls or all(b is not e for e in exported))]
    for name in sorted({name for b in owners for name in [*vars(b), *inspect.get_annotations(b)]}):
        if name.startswith("_") and name != "__call__":
            continue
        member = inspect.getattr_static(cls, name, None)
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            yield f"{label}.{name}{signature(getattr(cls, name))}"
        elif not type(member).__module__.startswith("sklearn"):
            yield f"{label}.{name}"


def described(label, thing, with_members=True):
    callable_ = inspect.isclass(thing) or inspect.isroutine(thing)
    if not callable_ or not ours(thing) or typing.is_typeddict(thing):
        yield label
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{label}: {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        yield label + signature(thing)
        if inspect.isclass(thing) and with_members:
            yield from members(label, thing)


def flags(label, command):
    yield label
    for one in command.params:
        names = "|".join(one.opts + one.secondary_opts) + "..." * (one.nargs < 0)
        default = one.to_info_dict()["default"]
        suffix = " (required)" if one.required else f" = {literal(default)}" if default else ""
        yield f"{label} {names}{suffix}"
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from flags(f"{label} {name}", inner)


def hooks():
    points = metadata.distribution("tapeloom").entry_points.select(group="tapeloom")
    holders = [core_hooks, *(getattr(point.load(), "TAPELOOM_HOOKSPECS", None) for point in points)]
    return sorted(name for one in holders for name in dir(one) if name.startswith("tapeloom_"))


def surface():
    for module in (tl, extend):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield from members("tapeloom.extend.registry", type(registry))
    yield f"plugin API {core_hooks.PLUGIN_API}"
    for hook in hooks():
        yield f"hook {hook}"
        kind = hook.removeprefix("tapeloom_")
        for entry in built_ins(kind):
            if kind == "commands":
                yield from flags(f"$ tapeloom {entry.name}", entry.load())
            elif kind in (*NAMESPACES, "serializers"):
                whole = kind in ("tasks", "testing")  # The others' methods are their base's.
                yield from described(f"{kind}.{entry.name}", entry.load(), whole)
            elif kind not in ("examples", "services"):
                yield f"{kind}.{entry.name}"
    yield from flags("$ tapeloom", program)


def imports(kind):
    """Return the (module, name) of each built-in of a kind."""
    return {(entry.load().__module__, entry.name) for entry in built_ins(kind)}


def stub(kind):
    return Path(getattr(tl, kind).__file__).with_suffix(".pyi")


def test_the_surface_is_as_recorded():
    recorded = RECORD.read_text(encoding="utf-8").splitlines()
    changes = list(difflib.unified_diff(recorded, list(surface()), lineterm="", n=0))
    assert not changes, "\n".join([*changes, ADVICE])


@pytest.mark.parametrize("kind", NAMESPACES)
def test_type_checkers_see_every_built_in(kind):
    tree = ast.parse(stub(kind).read_text())
    found = {(node.module, name.asname) for node in tree.body for name in node.names}
    assert found == imports(kind), ADVICE
    for module, name in found:
        assert getattr(sys.modules[module], name) is getattr(getattr(tl, kind), name)


def test_the_hook_reference_has_every_hook():
    page = (RECORD.parent.parent / "docs" / "hooks.md").read_text(encoding="utf-8")
    assert [hook for hook in hooks() if f"`{hook}`" not in page] == []


def record():
    RECORD.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
    paths = [stub(kind) for kind in NAMESPACES]
    for kind, path in zip(NAMESPACES, paths, strict=True):
        lines = [f"from {module} import {name} as {name}\n" for module, name in imports(kind)]
        path.write_text(STUB_HEADING + "".join(lines))
    for command in (["check", "--select", "I", "--fix"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--quiet", *paths], check=True)


if __name__ == "__main__":
    record()
