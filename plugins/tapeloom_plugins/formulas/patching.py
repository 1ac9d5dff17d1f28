"""Letting `len`, `np.arange` and their like take free sizes, while code is traced.

These are written in C and insist on plain numbers, so no tracer can answer for them. As torch.fx
does, we put wrappers in their place for the length of a trace. A wrapper passes on whatever is not
traced, so other threads notice nothing.
"""

import builtins
import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sized

import numpy as np

from tapeloom.extend import Symbolic, delaying_forks
from tapeloom_plugins.formulas.library.creating import unless_plain

_FUNCTIONS = {
    np: "arange linspace tri eye identity zeros ones full broadcast_to",
    math: "sqrt log log1p exp expm1 sin cos tanh floor ceil pow",
}
_lock = threading.RLock()


def _length(plain: Callable[[Sized], int]) -> Callable[..., object]:
    return lambda x: x._apply("size", x, 0) if isinstance(x, Symbolic) and x.shape else plain(x)


def _sized(function: Callable[..., object], named: Mapping[str, object]) -> Callable[..., object]:
    def size(x: object) -> object:
        if type(x) is tuple:
            return tuple(map(size, x))
        return named.get(x, x) if isinstance(x, str) else x

    return lambda *arguments, **options: function(*map(size, arguments), **options)


@contextlib.contextmanager
def taking_free_sizes(named: Mapping[str, object] = {}) -> Iterator[None]:
    """Wrap the functions for the length of the block. `named` has the sizes of named axes."""
    with delaying_forks(), _lock, contextlib.ExitStack() as undoing:
        wrappers = {(builtins, "len"): _length(len)}
        for module, names in _FUNCTIONS.items():
            wrappers |= {
                (module, k): unless_plain(k.replace("pow", "power"), getattr(module, k))
                for k in names.split()
            }
        for (module, name), wrapper in wrappers.items():
            undoing.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, _sized(wrapper, named) if named and module is np else wrapper)
        yield
