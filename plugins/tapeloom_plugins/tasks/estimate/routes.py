"""Two ways to compute a quantity at many points: as one expression, or on the ordinary tape."""

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom.internal import Binder, Buffers, Mode, Objective, Weights
from tapeloom_plugins.formulas.batching import over_rows
from tapeloom_plugins.formulas.expressions import Expression, held_as, leaf
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.routines import ArrayRoutine, in_turn
from tapeloom_plugins.formulas.specialising import specialise
from tapeloom_plugins.tasks.estimate.items import COLUMNS, itemised, true_graph
from tapeloom_plugins.tasks.estimate.planning import Axes
from tapeloom_plugins.tasks.estimate.tracing import DIRECTION, POINT, RESULT, Quantity
from tapeloom_plugins.tasks.estimate.vectors import Shapes, pack, unpack

_MOST_BYTES = 2**27  # Of NumPy's working memory for one call.
_MOST_BOUND = 4  # Numbers of rows for which compiled code keeps its arrays.


class Taped:
    """A model's own passes, which run one point after another. They suit any model."""

    def __init__(
        self, model: tl.Model, objective: Objective, weights: Weights, shapes: Shapes
    ) -> None:
        self._model, self._weights, self._shapes = model, weights, shapes
        self._scales = [loss.scale for loss in objective.losses.values()]
        graph, plain = true_graph(objective), Mode(scored=objective.scored)
        mode = attrs.evolve(plain, sources=frozenset(shapes), seeded=range(len(graph.outputs)))
        self._total = Binder(graph, Buffers.of(weights, shapes), model.backend, mode)
        self._items = Binder(itemised(graph), Buffers.of(weights), model.backend, plain)

    def run(self, name: Quantity, point: tl.Array, arrays: Sequence[tl.Array | None]) -> tl.Array:
        """Return the quantity at one point, for these inputs of the objective."""
        for key, value in unpack(point, self._shapes).items():
            self._weights[key][...] = value
        with self._model.backend.running():
            binding = (binder := self._total if name == "total" else self._items).bind(arrays)
            binder.reseed(self._model.seed)
            binding.load(arrays, padded=True)
            binding.forward()
            if name != "total":
                return pack(items[..., COLUMNS.index(name)] for items in binding.outputs)
            loss = np.dot(self._scales, [totals[0] for totals in binding.outputs])
            for at, seed in binding.seeds.items():
                seed.fill(self._scales[at])
            binding.backward()
        return pack([loss, binder.buffers.gradients.flat])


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
        leaves = _leaves_of(vector)
        self._moving = {k: leaves[k] for k in (*by_row, POINT, DIRECTION) if k in leaves}
        self._shared = {
            name: np.asarray(data[name], held_as(leaves[name].dtype, float), "C")
            for name in leaves.keys() - self._moving.keys()
        }
        self._rows = {k: data[k][None].swapaxes(0, axis + 1) for k, axis in by_row.items()}
        self._calls: dict[int, tuple[Callable[[], object], dict[str, tl.Array]]] = {}
        self._code, self._most = None, 2**62
        if crowd:
            from tapeloom_plugins.tasks.estimate.compiling import machine_code

            self._code = machine_code(vector, tuple(self._moving), crowd, axes)
        if not self._code:
            needed = sum(_routine(vector, tuple(self._moving), 1, *axes.items()).sizes.values())
            self._most = 1 << max(0, (_MOST_BYTES // (needed + 1)).bit_length() - 1)

    def run(self, given: Mapping[str, tl.Array], units: tl.Array) -> tl.Array:
        """Return the vector for each unit, at the `given` points and directions."""
        found = []
        for start in range(0, len(units), self._most):
            count = len(units[run := slice(start, start + self._most)])
            rows = count if self._code else 1 << (count - 1).bit_length()  # Plans take a while.
            call, arrays = self._calls.get(rows) or self._bind(rows)
            for name in self._moving:
                own = given[name][run] if name in given else self._rows[name][units[run]]
                arrays[name][:count], arrays[name][count:] = own, own[0]
            call()
            found.append(arrays[RESULT][:count].copy())
        return found[0] if len(found) == 1 else np.concatenate(found)

    def _bind(self, rows: int) -> tuple[Callable[[], object], dict[str, tl.Array]]:
        arrays = dict(self._shared)
        for name, x in (self._moving | {RESULT: self._vector}).items():
            shape = [rows, *(sizes.evaluate(size, self._axes) for size in x.shape)]
            arrays[name] = np.empty(shape, held_as(x.dtype, float))
        if self._code:
            self._calls = dict([*self._calls.items()][1 - _MOST_BOUND :])
            call = self._code.bind(arrays, rows, self._threads, self._axes)
        else:
            routine = _routine(self._vector, tuple(self._moving), rows, *self._axes.items())
            scratch = {k: np.empty(each.shape, np.uint8) for k, each in routine.scratch().items()}
            call = in_turn(routine.bind(np, scratch, arrays).forward)
        return self._calls.setdefault(rows, (call, arrays))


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
