"""Two ways to compute a quantity at many points: as one expression, or on the ordinary tape.

A *unit* is what one point is run on: a row of a part, or all of the part if `units` is None.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, sizes
from tapeloom.internal import (
    Binder,
    Buffers,
    Mode,
    Objective,
    Runner,
    Weights,
    take_rows,
)
from tapeloom_plugins.formulas.batching import over_rows
from tapeloom_plugins.formulas.expressions import Expression, held_as, leaf
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.routines import ArrayRoutine, in_turn
from tapeloom_plugins.formulas.specialising import specialise
from tapeloom_plugins.tasks.estimate.items import COLUMNS, itemised, true_graph
from tapeloom_plugins.tasks.estimate.parts import Part
from tapeloom_plugins.tasks.estimate.tracing import DIRECTION, POINT, RESULT, Quantity
from tapeloom_plugins.tasks.estimate.vectors import pack, unpack

Axes: TypeAlias = Mapping[sizes.Size, int]
_MOST_BYTES = 2**27  # Of NumPy's working memory for one call.


class Taped:
    """A model's own passes, which run one point after another. They suit any model."""

    def __init__(
        self, model: tl.Model, objective: Objective, weights: Weights, names: Sequence[str]
    ) -> None:
        self._model, self._objective, self._weights = model, objective, weights
        self._shapes = {name: weights[name].shape for name in names}
        graph, self._buffers = true_graph(objective), Buffers.of(weights, names)
        plain = Mode(scored=objective.scored)
        mode = attrs.evolve(plain, sources=frozenset(names), seeded=range(len(graph.outputs)))
        self._runner = Runner(model, objective, Strategy(), mode, self._buffers)
        self._gradients = Binder(graph, self._buffers, model.backend, mode)
        self._items = Binder(itemised(graph), Buffers.of(weights), model.backend, plain)

    def run(self, name: Quantity, part: Part, points: tl.Array, units: tl.Array | None) -> tl.Array:
        """Return the quantity at each point, as (points, elements)."""
        found = []
        for at, point in enumerate(points):
            rows = slice(None) if units is None else slice(units[at], units[at] + 1)
            for key, value in unpack(point, self._shapes).items():
                self._weights[key][...] = value
            with self._model.backend.running():
                found.append(self._one(name, take_rows(part.arrays, self._objective.axes, rows)))
        return np.stack(found)

    def _one(self, name: Quantity, arrays: Sequence[tl.Array | None]) -> tl.Array:
        binder = self._gradients if name == "total" else self._items
        binding = binder.bind(arrays)
        binder.reseed(self._model.seed)
        if name != "total":
            binding.load(arrays, padded=True)
            binding.forward()
            return pack(items[..., COLUMNS.index(name)] for items in binding.outputs)
        totals = self._runner.forward(binding, arrays)
        totals[1::2] = weights = [1.0] * len(self._objective.losses)  # A sum, and not a mean.
        self._runner.backward(binding, weights)
        return pack([np.array(self._objective.loss(totals)), self._buffers.gradients.flat])


class Traced:
    """An expression on one part's data, at many points side by side.

    Args:
        vector: The quantity, or its tangent, for one unit.
        data: Arrays by the names of their leaves.
        by_row: The batch axis of each of those from which a unit takes one row.
        axes: This part's sizes of the free axes.
        crowd: How many points at a time to compile it for, or 0 to run it on NumPy.
        threads: How many threads compiled code may use.
    """

    def __init__(
        self,
        vector: Expression,
        data: Mapping[str, tl.Array],
        by_row: Mapping[str, int],
        axes: Axes,
        crowd: int,
        threads: int,
    ) -> None:
        self._vector, self._axes, self._threads = vector, axes, threads
        self._leaves = leaves = _leaves_of(vector)
        self._shared = {
            name: np.asarray(data[name], held_as(x.dtype, float), "C")
            for name, x in leaves.items()
            if name in data and name not in by_row
        }
        self._rows = {
            name: np.expand_dims(np.moveaxis(data[name], axis, 0), axis + 1)
            for name, axis in by_row.items()
            if name in leaves
        }
        self._moving = (*self._rows, *(name for name in (POINT, DIRECTION) if name in leaves))
        self._buffers: dict[str, tl.Array] = {}
        self._calls: dict[int, Callable[[], object]] = {}
        self._code = None
        if crowd:
            from tapeloom_plugins.tasks.estimate.compiling import machine_code

            self._code = machine_code(vector, self._moving, crowd, axes)

    def run(self, given: Mapping[str, tl.Array], units: tl.Array | None) -> tl.Array:
        """Return the vector for each row of the `given` points and directions."""
        count = len(given[POINT])
        if not self._code and count > (most := self._most_rows):
            runs = (slice(start, start + most) for start in range(0, count, most))
            parts = (
                ({k: a[s] for k, a in given.items()}, units if units is None else units[s])
                for s in runs
            )
            return np.concatenate([self.run(*part) for part in parts])
        rows = count if self._code else 1 << (count - 1).bit_length()  # Plans take a while.
        call = self._calls.get(rows) or self._bind(rows)
        for name in self._moving:
            buffer = self._buffers[name]
            buffer[:count] = given[name] if name in given else self._rows[name][units]
            if rows > count:
                buffer[count:rows] = buffer[0]
        call()
        return self._buffers[RESULT][:count].copy()

    @functools.cached_property
    def _most_rows(self) -> int:
        needed = sum(_routine(self._vector, self._moving, 1, *self._axes.items()).sizes.values())
        return 1 << max(0, (_MOST_BYTES // (needed + 1)).bit_length() - 1)

    def _bind(self, rows: int) -> Callable[[], object]:
        if rows > len(self._buffers.get(RESULT, ())):
            likes = {name: self._leaves[name] for name in self._moving} | {RESULT: self._vector}
            self._calls.clear()
            for name, x in likes.items():
                shape = [rows, *(sizes.evaluate(size, self._axes) for size in x.shape)]
                self._buffers[name] = np.empty(shape, held_as(x.dtype, float))
        arrays = self._shared | {name: buffer[:rows] for name, buffer in self._buffers.items()}
        if self._code:
            self._calls = dict([*self._calls.items()][-3:])
            call = self._code.bind(arrays, rows, self._threads, self._axes)
        else:
            routine = _routine(self._vector, self._moving, rows, *self._axes.items())
            scratch = {k: np.empty(each.shape, np.uint8) for k, each in routine.scratch().items()}
            call = in_turn(routine.bind(np, scratch, arrays).forward)
        return self._calls.setdefault(rows, call)


@functools.lru_cache(32)
def _leaves_of(vector: Expression) -> Mapping[str, Expression]:
    return Formula({RESULT: vector}).leaves


@functools.lru_cache(256)
def _routine(
    vector: Expression, by_row: tuple[str, ...], rows: int, *axes: tuple[sizes.Size, int]
) -> ArrayRoutine:
    one = Formula(specialise({RESULT: vector}, dict(axes)) if axes else {RESULT: vector})
    stacked = {x: leaf(k, (rows, *x.shape), x.dtype) for k, x in one.leaves.items() if k in by_row}
    (result,) = over_rows([one.outputs[RESULT]], stacked, rows)
    return ArrayRoutine(Formula({RESULT: result}), np.float64)
