"""Letting `len`, `np.arange` and their like take free sizes, while code is traced.

These are written in C and insist on plain numbers, so no tracer can answer for them. As torch.fx
does, we put wrappers in their place for the length of a trace. A wrapper passes on whatever is not
traced, so other threads notice nothing.
"""

import builtins
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sized

import numpy as np

from tapeloom.extend import delaying_forks
from tapeloom_plugins.formulas.tracer import Tracer, call, is_traced

_FUNCTIONS = {
    np: "arange linspace tri eye identity zeros ones full",
    math: "sqrt log log1p exp expm1 sin cos tanh floor ceil pow",
}
_lock = threading.RLock()


def _length(plain: Callable[[Sized], int]) -> Callable[..., object]:
    return lambda x: x.shape[0] if isinstance(x, Tracer) and x.shape else plain(x)


def _function(name: str, plain: Callable[..., object]) -> Callable[..., object]:
    def function(*arguments: object, **options: object) -> object:
        is_ours = is_traced([*arguments, *options.values()])
        return (functools.partial(call, name.replace("pow", "power")) if is_ours else plain)(
            *arguments, **options
        )

    return function


@contextlib.contextmanager
def taking_free_sizes() -> Iterator[None]:
    """Wrap the functions for the length of the block."""
    with delaying_forks(), _lock, contextlib.ExitStack() as undoing:
        wrappers = {(builtins, "len"): _length(len)}
        for module, names in _FUNCTIONS.items():
            wrappers |= {(module, k): _function(k, getattr(module, k)) for k in names.split()}
        for (module, name), wrapper in wrappers.items():
            undoing.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, wrapper)
        yield
