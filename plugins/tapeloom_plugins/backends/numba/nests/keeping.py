"""Keeping a nest's assembly on disk, since writing it takes longer than tracing or loading it."""

import functools
import hashlib
import inspect
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks import target
from tapeloom_plugins.backends.numba.blocks.cache import cached_code
from tapeloom_plugins.formulas import expressions, scans
from tapeloom_plugins.formulas.expressions import FLOAT, Expression, in_order

_Written = TypeVar("_Written")
_PLAIN_SETTINGS = (expressions.Cut, expressions.Window, scans.Recurrence)


class _UndescribableError(Exception):
    """Something may hold code, such as a plugin's activation, that could change unnoticed."""


@functools.cache
def _writer() -> str:
    """Describe all the code that writes assembly, and the processor that it writes for."""
    folders = Path(__file__).parents[1], Path(inspect.getfile(scans)).parent
    sources = sorted(source for folder in folders for source in folder.rglob("*.py"))
    sources += Path(inspect.getfile(sizes)).parent.glob("sizes.py")
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    # A frozen program lacks some of the source, and goes by the version.
    return f"{code} {tl.__version__} {target.X86} {target.NAME} {target.FEATURES}"


def _described(given: object) -> str:
    """Return a text that differs whenever some expressions and plain values do."""
    numbers, lines = dict[Expression, int](), list[str]()

    def text(x: object) -> str:
        if isinstance(x, Expression):
            for node in () if x in numbers else in_order([x], numbers):
                if node not in numbers:
                    fields = node.operation, node.operands, node.shape, node.dtype, node.setting
                    lines.append(text(fields))
                    numbers[node] = len(lines)
            return f"#{numbers[x]}"
        if isinstance(x, tuple):
            return f"({','.join(map(text, x))})"
        if isinstance(x, _PLAIN_SETTINGS):
            return type(x).__name__ + text(attrs.astuple(x, recurse=False))
        if isinstance(x, np.dtype):
            return "float" if x is FLOAT else x.str
        if isinstance(x, sizes.Size) and all(sizes.lowest(axis) == 1 for axis in x.axes):
            return f"<{x}>"
        if x is None or type(x) in (bool, int, float, str, bytes):
            return repr(x)
        raise _UndescribableError

    return "\n".join([text(given), *lines])


def kept(given: tuple[object, ...], write: Callable[[], _Written]) -> _Written:
    """Return `write()`, which depends on nothing but `given`, from the cache if it is there."""
    try:
        key = f"{_writer()} {_described(given)}"
    except _UndescribableError:
        return write()
    packed = cached_code(key, lambda: zlib.compress(pickle.dumps(write()), 1))
    written: _Written = pickle.loads(zlib.decompress(packed))
    return written
