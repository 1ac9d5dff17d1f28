"""Formulas: element-wise Python functions, traced and compiled into loops over a row.

A formula takes its settings, then one `Row` for each array, and may return a value to reduce:

    def scale(factor, source, target):
        target[0] = factor * source[0]
"""

import functools
import inspect
import math
from collections.abc import Callable
from types import FunctionType, NoneType
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks import approximations  # noqa: F401
from tapeloom_plugins.backends.numba.blocks.emitting import (
    FLOAT,
    INDEX,
    WORD,
    Emitter,
    instructions,
)
from tapeloom_plugins.backends.numba.blocks.linking import FUNCTION_NAME, CodeAddress, machine_code
from tapeloom_plugins.backends.numba.blocks.vectors import OPERATIONS, Vector
from tapeloom_plugins.formulas.expressions import CustomSlope, Expression

_ROWS = 5
_SIGNATURE = ir.FunctionType(FLOAT, [INDEX] * (1 + _ROWS))
_REDUCTIONS: dict[str, Any] = {"sum": (np.add, 0.0), "max": (np.maximum, -math.inf)}
_MOST_REMEMBERED = 256
_addresses: dict[object, CodeAddress] = {}  # By what `compiled` was given.


class Row:
    """An array as a formula sees it: a series of blocks, each of `count` floats.

    The loop around a formula moves along the blocks one vector at a time. `row[k]` reads or
    writes the current vector of block k.
    """

    def __init__(
        self,
        emitter: Emitter,
        base: ir.Value,
        count: ir.Value,
        index: ir.Value,
        mask: ir.Value | None,
    ) -> None:
        self._emitter, self._count, self._mask = emitter, count, mask
        self._base, self._index = emitter.pointer(base), index

    def _pointer(self, block: int) -> ir.Value:
        return self._emitter.offset(
            self._emitter.offset(self._base, block, self._count), self._index
        )

    def __getitem__(self, block: int) -> Any:
        return Vector(self._emitter, self._emitter.load(self._pointer(block), self._mask))

    def __setitem__(self, block: int, value: object) -> None:
        floats = Vector(self._emitter, None).like(value).floats
        self._emitter.store(floats, self._pointer(block), self._mask)

    def at(self, indices: Vector) -> Any:
        """Return the floats at `indices`, which were read from a row of int32."""
        emitter = self._emitter
        words = emitter.builder.bitcast(indices.value, ir.VectorType(WORD, emitter.lanes))
        return Vector(emitter, emitter.gather(self._base, words))

    def scalars(self, count: int) -> list[Any]:
        """Return the row's first floats, each the same in every lane."""
        emitter = self._emitter
        values = (emitter.builder.load(emitter.offset(self._base, at)) for at in range(count))
        return [Vector(emitter, emitter.spread(value)) for value in values]


def compiled(
    formula: Callable[..., Any], *settings: object, reduce: str = "sum", unroll: int = 1
) -> CodeAddress:
    """Return the address of the machine code of `formula` with these settings, for `apply`.

    `reduce` says how the values that it returns are combined. With `unroll`, the loop keeps that
    many running results, so that each addition need not wait for the last.
    """
    try:
        key = formula, _value_key(settings), reduce, unroll
    except (TypeError, RecursionError):  # Traced each time, but equal traces still share code.
        return machine_code(_trace(formula, settings, reduce, unroll))
    if (address := _addresses.get(key)) is None:
        if len(_addresses) >= _MOST_REMEMBERED:
            _addresses.clear()
        address = _addresses[key] = machine_code(_trace(formula, settings, reduce, unroll))
    return address


def _value_key(setting: Any) -> object:
    """Return a key made of all that a setting holds. Raise `TypeError` if that is not plain data.

    An activation's own `==` and `hash` will not do: they may be missing, or leave out a field.
    """
    kind = type(setting)
    if kind in (NoneType, bool, int, float, str):
        return repr(setting)  # Unlike ==, this tells 0.0 from -0.0.
    if kind in (tuple, list):
        return kind, *map(_value_key, setting)
    if kind is dict:
        return kind, *map(_value_key, setting.items())
    if kind is FunctionType and not setting.__closure__:
        return kind, setting
    if kind is Expression:
        return setting
    if isinstance(setting, tl.Activation) and not kind.__module__.startswith("tapeloom_plugins."):
        return CustomSlope(setting, kind)  # By identity: its code may read what has since changed.
    if isinstance(setting, tl.Activation | tl.Layer):
        return kind, _value_key(object.__getstate__(setting))  # Every attribute and slot.
    raise TypeError(f"a {kind.__name__} is not plain data")


def new_function(signature: ir.FunctionType = _SIGNATURE) -> tuple[ir.Function, Emitter]:
    """Return an empty function, by default one that `apply` can call, and its body's emitter."""
    module = ir.Module()
    module.triple = binding.get_process_triple()
    function = ir.Function(module, signature, FUNCTION_NAME)
    return function, Emitter(ir.IRBuilder(function.append_basic_block()))


def _trace(
    formula: Callable[..., Any], settings: tuple[object, ...], reduce: str, unroll: int
) -> str:
    """Return the LLVM assembly of a loop around `formula`."""
    function, emitter = new_function()
    builder, lanes, (count, *bases) = emitter.builder, emitter.lanes, function.args
    bases = bases[: len(inspect.signature(formula).parameters) - len(settings)]
    combine, neutral = _REDUCTIONS[reduce]
    totals = [emitter.constant(neutral)] * unroll

    def merged(first: ir.Value, second: ir.Value) -> ir.Value:
        return combine(Vector(emitter, first), Vector(emitter, second)).floats

    def emit(index: ir.Value, total: int, mask: ir.Value | None = None) -> None:
        value: Any = formula(*settings, *(Row(emitter, base, count, index, mask) for base in bases))
        if value is not None:
            if mask is not None:
                value = OPERATIONS[np.where](Vector(emitter, mask), value, value.like(neutral))
            totals[total] = merged(totals[total], value.floats)

    with emitter.loop(INDEX(0), count, lanes * unroll, totals) as index:
        for step in range(unroll):
            emit(builder.add(index, INDEX(step * lanes)), step)
    if unroll > 1:
        with emitter.loop(emitter.reached, count, lanes, totals) as index:
            emit(index, 0)
    # One more round if there is a remainder.
    with emitter.loop(
        emitter.reached, builder.add(count, INDEX(lanes - 1)), lanes, totals
    ) as index:
        emit(index, 0, emitter.first_lanes(builder.sub(count, index)))
    builder.ret(emitter.fold(functools.reduce(merged, totals), merged))
    return str(function.module)


@instructions(types.float32)
def apply(
    emitter: Emitter,
    code: ir.Value,
    count: ir.Value,
    a: ir.Value,
    b: ir.Value,
    c: ir.Value,
    d: ir.Value,
    e: ir.Value,
) -> ir.Value:
    """Run a compiled formula over `count` elements of the rows at these addresses."""
    function = emitter.builder.inttoptr(code, _SIGNATURE.as_pointer())
    return emitter.builder.call(function, [count, a, b, c, d, e])
