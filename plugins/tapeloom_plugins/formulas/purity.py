"""Telling whether a layer's forward pass reaches anything but its call and its fixed settings.

A trace runs the code once, so it would lose side effects and later changes to what the code reads.
"""

import builtins
import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

import tapeloom as tl

_PURE_PACKAGES = frozenset(
    {"builtins", "functools", "itertools", "math", "numpy", "operator", "_functools", "_operator"}
    | {"tapeloom", "tapeloom_plugins"}
)
_IMPURE_BUILTINS = (print, open, input, setattr, globals)
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME")
_FIXED = (int, float, str, bytes, type(None), np.generic, np.dtype, tl.Activation, tl.Initializer)


def is_self_contained(layer: tl.Layer) -> bool:
    """Whether the code of `forward`, and of all that it names, shows no way to the outside."""
    seen: set[types.CodeType] = set()

    def is_fixed(value: object) -> bool:
        if isinstance(value, tuple | frozenset):
            return all(map(is_fixed, value))
        if isinstance(value, (*_FIXED, np.ufunc)):
            return True
        if isinstance(value, types.ModuleType):
            return value.__name__.partition(".")[0] in _PURE_PACKAGES
        if isinstance(value, types.MethodType) and value.__self__ is layer:
            value = value.__func__
        if not callable(value) or any(value is builtin for builtin in _IMPURE_BUILTINS):
            return False
        if str(getattr(value, "__module__", "")).partition(".")[0] in _PURE_PACKAGES:
            return True
        return isinstance(value, types.FunctionType) and keeps_to_itself(value)

    def keeps_to_itself(function: types.FunctionType) -> bool:
        if function.__code__ in seen:
            return True
        seen.add(function.__code__)
        closure = inspect.getclosurevars(function).nonlocals
        if not all(is_fixed(value) for name, value in closure.items() if name != "__class__"):
            return False
        for step in _instructions(function.__code__):
            name = step.argval
            if step.opname in _STORES or (step.opname == "STORE_DEREF" and name in closure):
                return False
            if step.opname == "LOAD_GLOBAL":
                value: Any = function.__globals__.get(name, getattr(builtins, name, None))
                # A number counts as a constant only under a constant's name.
                if not is_fixed(value) or (isinstance(value, _FIXED) and not name.isupper()):
                    return False
            is_own = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and hasattr(type(layer), name)
            if is_own and not is_fixed(getattr(layer, name)):
                return False
        return True

    own = getattr(layer, "__dict__", {}).values()
    passes = [vars(cls)["forward"] for cls in type(layer).__mro__ if "forward" in vars(cls)]
    return all(map(is_fixed, (*own, *passes)))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)
