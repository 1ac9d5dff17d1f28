"""A compiled formula on the arrays of one call: its prelude, its tables and its gradients."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, stride
from tapeloom_plugins.backends.numba.blocks.products import Mixed, product
from tapeloom_plugins.backends.numba.blocks.programs import Work
from tapeloom_plugins.backends.numba.blocks.rows import add_to, copy, each_row, zero
from tapeloom_plugins.backends.numba.compiler.machine_code import Code
from tapeloom_plugins.backends.numba.compiler.planning import Plan, VectorGradient
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.array_calls import copying
from tapeloom_plugins.formulas.expressions import (
    Expression,
    dependents,
    in_order,
    substitute,
)
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.hoisting import Hoisted, Prelude, hoist
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.tracer import Tracer

_LINE = 16  # Floats in a cache line.
_LONGEST_RUNNING_SUM = 512
_MOST_POSITIONS = 256


def padded(size: int) -> int:
    """Round up to an odd number of cache lines, so that rows fall in different cache sets."""
    return size and (-(-size // _LINE) | 1) * _LINE


def split(formula: Formula, varying: Collection[str]) -> Hoisted:
    """Split off the prelude, after rewriting the operations that have no lines of their own."""
    while True:
        roots = formula.outputs.values()
        moving = dependents(roots, lambda n: n.operation == "leaf" and n.setting in varying)
        found = ((node, _rewritten(node)) for node in in_order(roots) if node in moving)
        if (change := next((pair for pair in found if pair[1] is not pair[0]), None)) is None:
            return hoist(formula, varying, keep_views=True)
        formula = attrs.evolve(formula, outputs=substitute(formula.outputs, dict([change])))


def _rewritten(node: Expression) -> Expression:
    """Return a running sum as a product, a choice of known positions as slices, or else `node`."""
    is_along_row = node.operation == "cumsum" and node.setting == node.ndim - 1 > 0
    if is_along_row and node.kind == "f" and node.shape[-1] <= _LONGEST_RUNNING_SUM:
        return _running_sum(Tracer(node.operands[0])).expression
    if node.operation == "gather" and len(node.operands) == 2:
        (source, index), axis = node.operands, node.setting
        if index.operation == "constant" and 0 < index.size <= _MOST_POSITIONS:
            places = (index.value % source.shape[axis]).flat
            parts = [operations.cut(source, axis, slice(at, at + 1)) for at in places]
            return operations.reshape(operations.concatenate(parts, axis), node.shape)
    return node


def _running_sum(x: Tracer) -> Tracer:
    """Multiply by a triangle of ones. Its zeros must not meet an infinity, so those are counted."""
    ones, is_finite, unit = np.tri(x.shape[-1]).T, xp.isfinite(x), 2.0 * _LONGEST_RUNNING_SUM
    marks = xp.where(is_finite, 0.0, xp.where(x < 0, 0.0, 1.0) + xp.where(x > 0, 0.0, unit))
    counts = xp.stop(marks) @ ones
    falls = xp.floor(counts / unit)
    ends = xp.where(counts > falls * unit, np.inf, 0.0) - xp.where(falls > 0, np.inf, 0.0)
    return xp.where(is_finite, x, 0.0) @ ones + ends  # type: ignore[no-any-return]


def table_for(code: Code, buffers: Mapping[str, tl.Array]) -> tl.Array:
    """Return the table that `code` finds its buffers in.

    A buffer is (width,) if all rows share it, and otherwise (rows, width) or (rows, time, width).
    """
    return np.array([locate(buffers[name]) for name in code.buffers], np.int64)


class Location(NamedTuple):
    """A buffer's address, and its strides from row to row and from step to step."""

    address: int
    row: int
    time: int


def locate(buffer: tl.Array) -> Location:
    """Return where a buffer's rows lie. An axis that it lacks, or that has size 1, is repeated."""
    sizes = (*buffer.shape[:-1], 1, 1)
    return Location(address(buffer), *(stride(buffer, a) if sizes[a] > 1 else 0 for a in (0, 1)))


@attrs.frozen
class _Product:
    """target = left · right, as one of the shares of a gradient."""

    target: tl.Array
    left: tl.Array
    right: tl.Array


@attrs.frozen
class _Vector:
    """target = source, likewise."""

    target: tl.Array
    source: tl.Array


class SharedArrays:
    """The arrays of a call that all rows share, and the work that gives their gradients.

    Args:
        halves: The formula, split.
        prelude: The runner of its prelude.
        call: The call, for its scratch memory.
        given: The formula's leaves and outputs, and the gradients that are needed, by name.

    Attributes:
        arrays: `given`, with the invariants and their gradients. All are contiguous.
        setup: The work that must come first in a forward pass.
    """

    def __init__(
        self,
        halves: Hoisted,
        prelude: Prelude,
        call: tl.Call,
        given: Mapping[str, tl.Array],
        threads: int,
        mixed: Mixed | None = None,
    ) -> None:
        self._prelude, self.arrays = prelude.bind(call, given)
        self._halves, self._given = halves, given
        self._product = functools.partial(product, threads=threads, mixed=mixed)
        self.setup: list[Work] = list(self._prelude.forward)
        for name in halves.body.leaves.keys() & given.keys():
            if not given[name].flags.c_contiguous:  # A parameter that is used transposed.
                self.arrays[name] = np.empty(given[name].shape, np.float32)
                self.setup.append(copying(given[name], self.arrays[name]))
        self._shares: dict[str, list[_Product | _Vector]] = {}

    def add_product(self, name: str, target: tl.Array, left: tl.Array, right: tl.Array) -> None:
        """Give `target`, which is a part of the gradient of `name`, the share left · right."""
        if target.shape[1] > 1 and stride(target, 1) != 1:
            target, left, right = target.T, right.T, left.T
        self._shares.setdefault(name, []).append(_Product(target, left, right))

    def gradients(
        self, plan: Plan, names: Sequence[str], records: tl.Array, sums: tl.Array
    ) -> list[Work]:
        """Return the work that fills the gradients of `names`, after the rows' backward pass."""
        targets = {name: self.arrays.get(gradient_name(name)) for name in names}
        for each in plan.matrices:
            if (gradient := targets.get(each.matrix.buffer)) is not None:
                operands = records[:, each.source.span].T, records[:, each.error.span]
                self.add_product(each.matrix.buffer, each.matrix.within(gradient), *operands)
        for part in _joined(plan.vectors):
            if (gradient := targets.get(part.target.buffer)) is not None:
                share = _Vector(gradient.reshape(-1)[part.target.span], sums[0, part.total.span])
                self._shares.setdefault(part.target.buffer, []).append(share)
        work: list[Work] = [each_row(compiled(add_to), sums[1:], sums[0])] if sums[1:].size else []
        for name, gradient in targets.items():
            work += [] if gradient is None else self._fill(gradient, self._shares.get(name, []))
        work += self._prelude.backward
        for name in map(gradient_name, self._halves.prelude.wanted):
            if name in self._given:
                arrays = self._prelude.results[name].reshape(-1), self._given[name].reshape(-1)
                work.append(each_row(compiled(add_to), *arrays))
        return work

    def _fill(self, gradient: tl.Array, shares: list[_Product | _Vector]) -> list[Work]:
        """Write the shares straight in if they tile the gradient, and otherwise add them up."""
        views = [share.target for share in shares]
        overlap = any(itertools.starmap(np.shares_memory, itertools.combinations(views, 2)))
        adding = overlap or sum(view.size for view in views) != gradient.size
        work: list[Work] = [zero(gradient.reshape(-1))] if adding else []
        for share in shares:
            if isinstance(share, _Product):
                start = share.target if adding else None
                work.append(self._product(share.target, share.left, share.right, start))
            elif adding:
                work.append(each_row(compiled(add_to), share.source, share.target))
            else:
                work.append(copy(share.source, share.target))
        return work


def _joined(parts: Sequence[VectorGradient]) -> list[VectorGradient]:
    """Join the parts that are neighbours both in the sums and in their gradient."""
    joined: list[VectorGradient] = []
    for part in parts:
        last = joined[-1] if joined else part
        width = last.target.width + part.target.width
        following = [
            place.part(place.width, part.target.width) for place in (last.target, last.total)
        ]
        if following == [part.target, part.total]:
            joined[-1] = VectorGradient(last.target.part(0, width), last.total.part(0, width))
        else:
            joined.append(part)
    return joined
