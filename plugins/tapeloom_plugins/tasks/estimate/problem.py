"""A model, a loss and data, as a loss and its derivatives at many points at once."""

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

import tapeloom as tl
from tapeloom.extend import checked
from tapeloom.internal import Objective, Weights, check_within, take_rows
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.tasks.estimate.parts import read_parts
from tapeloom_plugins.tasks.estimate.planning import plan_for
from tapeloom_plugins.tasks.estimate.routes import Taped, Traced
from tapeloom_plugins.tasks.estimate.tracing import (
    DIRECTION,
    POINT,
    Quantity,
    along_direction,
    has_recurrence,
)
from tapeloom_plugins.tasks.estimate.vectors import pack

_MOST_ELEMENTS = 2**17  # In the arrays of one call, so that they stay in the cache.
_CROWD = 1024  # Rows always get the code for many, so that their rounding is always the same.
_DIFFERENCE = 6e-6  # The cube root of float64's precision, at which central differences do best.


class Problem:
    """What is minimised, in float64. A *fit* is to all the data, or with `each` to one row.

    Its methods take `points`, (count, parameters), and `fits`, the number of each one's fit.

    Attributes:
        shapes: Those of the parameters that are estimated, by name.
        start: Their present values, as a vector. `low` and `high` are their bounds.
        fits: The fits' numbers, with those of the same shapes together.
        is_least_squares: Whether the loss is a sum of squared residuals.
        workers: How many threads may each work on a `share` of their own.
    """

    def __init__(self, model: tl.Model, loss: object, data: object, *, each: bool = False) -> None:
        objective = Objective(checked("The model to estimate", model, tl.Model).graph, loss, ())
        self.each, self.objective, declared = each, objective, objective.graph.parameters
        self.is_least_squares = all(type(x) is tl.losses.MSE for x in objective.losses.values())
        self.model = model.clone(
            dtype="float64", backend=None if model.backend.xp is np else "numpy"
        )
        self.weights = weights = Weights(self.model, declared)
        free = {str(p.name): p for p in declared if p.trainable and not p.statistic}
        self.shapes = {name: p.shape for name, p in free.items()}
        if not any(map(math.prod, self.shapes.values())):
            raise tl.UsageError("There is nothing to estimate: no parameter is trainable.")
        self.low, self.high = (
            pack(np.full(p.shape, (p.bounds or (-np.inf, np.inf))[end]) for p in free.values())
            for end in (0, 1)
        )
        first, width = pack(weights[name] for name in free), self.high - self.low
        self.start = first.clip(self.low, self.high)
        for name, p in free.items() if (self.start != first).any() else ():
            if p.bounds:  # A float32 value may lie outside by its rounding.
                check_within(f"The parameter {name!r}", weights[name].astype(model.dtype), p.bounds)
        unknown = np.where((width > 0) & (width < np.inf), width, 1)
        self._least_sizes = np.where(self.start, abs(self.start), unknown)

        self.parts = read_parts(objective, data, model.seed)
        self.fits = np.concatenate([p.numbers for p in self.parts]) if each else np.zeros(1, int)
        self._places = self.fits.argsort()  # Where each row lies when the parts are put end to end.
        self._edges = np.cumsum([0, *(len(part.numbers) for part in self.parts)])
        self._plan = plan_for(model, objective, self.shapes, self.parts, weights, each=each)
        self._compiles = self.model.backend.name == "numba" and bool(self._plan.vectors)
        self.workers = self.model.backend.threads if self._compiles else 1
        self._traced: dict[tuple[Expression, int], Traced] = {}

    def share(self, workers: int) -> "Problem":
        """Return the same problem with buffers of its own, for one of so many threads."""
        own = copy.copy(self)
        own._traced, own.workers = {}, self.workers // workers
        return own if workers > 1 else self

    def sizes(self, points: tl.Array) -> tl.Array:
        """Return what would be a large change of each parameter, by its values and bounds."""
        return np.maximum(abs(points), self._least_sizes)  # type: ignore[no-any-return]

    @property
    def is_exact(self) -> bool:
        """Whether second derivatives come from forward mode, and not from differences."""
        total = self._plan.vectors.get("total")
        return bool(total and along_direction(total, len(self.start)))

    @property
    def is_recurrent(self) -> bool:
        """Whether it is known to loop over time, so that its second derivatives are costly."""
        return any(map(has_recurrence, self._plan.vectors.values()))

    def loss(self, points: tl.Array, fits: tl.Array) -> tuple[tl.Array, tl.Array]:
        """Return the losses, (count,), and their gradients, (count, parameters)."""
        totals = _summed(len(fits), self.blocks("total", points, fits))
        return totals[:, 0], totals[:, 1:]

    def count(self, points: tl.Array, fits: tl.Array) -> tl.Array:
        """Return how many items have any weight."""
        blocks = self.blocks("counted", points, fits)
        return _summed(len(fits), ((at, counted.sum(-1)) for at, counted in blocks))

    def hessian(self, points: tl.Array, fits: tl.Array, ways: tl.Array | None = None) -> tl.Array:
        """Return the Hessians, or their products with some directions, (ways, parameters)."""
        ways = np.eye(len(self.start)) if ways is None else ways
        return _summed(len(fits), self.blocks("total", points, fits, ways))[:, :, 1:]

    def outer_product(self, name: Quantity, points: tl.Array, fits: tl.Array) -> tl.Array:
        """Return JᵀJ, where J is the Jacobian of the items' losses or residuals."""
        blocks = self.blocks(name, points, fits, np.eye(len(self.start)))
        return _summed(len(fits), ((at, slopes @ slopes.mT) for at, slopes in blocks))

    def blocks(
        self, name: Quantity, points: tl.Array, fits: tl.Array, ways: tl.Array | None = None
    ) -> Iterator[tuple[tl.Array, tl.Array]]:
        """Yield a quantity, or its derivatives along `ways`, in blocks that fit in the cache.

        Each is positions among the points, and an array of (those, units, [ways,] elements).
        """
        repeats = 1 if ways is None else len(ways)
        for part, at, units in self._work(fits, repeats):
            own = points[at].repeat(units.shape[1] * repeats, 0)
            if ways is None:
                yield at, self._values(name, part, units.ravel(), own).reshape(*units.shape, -1)
            else:
                along = ways[None].repeat(units.size, 0).reshape(own.shape)
                found = self._slopes(name, part, units.repeat(repeats), own, along)
                yield at, found.reshape(*units.shape, repeats, -1)

    def _work(self, fits: tl.Array, repeats: int) -> Iterator[tuple[int, tl.Array, tl.Array]]:
        """Yield each block's part, its positions among the fits, and their units."""
        everyone, places = np.arange(len(fits)), self._places[fits]
        homes = self._edges.searchsorted(places, "right") - 1
        for part in sorted(set(homes.tolist())) if self.each else range(len(self.parts)):
            numbers, arrays = self.parts[part]
            count = len(numbers) if self._plan.by_row else 1
            size = sum(x.size for x in arrays.values() if x is not None) // count + len(self.start)
            most = max(1, 16 // repeats, _MOST_ELEMENTS // (size * repeats) // 8 * 8)
            if self.each or count == 1:
                for at in _pieces(everyone[homes == part] if self.each else everyone, most):
                    yield part, at, places[at, None] - self._edges[part] * self.each
            else:
                pairs = itertools.product(everyone[:, None], _pieces(np.arange(count), most))
                yield from ((part, at, units[None]) for at, units in pairs)

    def _values(self, name: Quantity, part: int, units: tl.Array, points: tl.Array) -> tl.Array:
        if vector := self._plan.vectors.get(name):
            return self._route(vector, part, 1).run({POINT: points}, units)
        arrays, found = list(self.parts[part].arrays.values()), []
        for unit, point in zip(units, points, strict=True):
            rows = slice(unit, unit + 1) if self._plan.by_row else slice(None)
            found.append(self._taped.run(name, point, take_rows(arrays, self.objective.axes, rows)))
        return np.stack(found)

    def _slopes(
        self, name: Quantity, part: int, units: tl.Array, points: tl.Array, ways: tl.Array
    ) -> tl.Array:
        """Return tangents, or else central differences, which become one-sided at a bound."""
        vector = self._plan.vectors.get(name)
        if tangent := vector and along_direction(vector, len(self.start)):
            return self._route(tangent, part, len(self.start)).run(
                {POINT: points, DIRECTION: ways}, units
            )
        sizes = np.maximum(abs(points), 1e-2 * self._least_sizes)
        step = _DIFFERENCE / (abs(ways) / sizes).max(1, keepdims=True, initial=1e-300)
        ends = np.array([points + step * ways, points - step * ways])
        is_inside = (ends.clip(self.low, self.high) == ends).all(2, keepdims=True)
        is_used = is_inside | ~is_inside[::-1]
        above, below = (self._values(name, part, units, x) for x in np.where(is_used, ends, points))
        return (above - below) / (step * is_used.sum(0))  # type: ignore[no-any-return]

    def _route(self, vector: Expression, part: int, crowd: int) -> Traced:
        if (vector, part) not in self._traced:
            arrays, plan = self.parts[part].arrays, self._plan
            data = {**self.weights} | {k: array for k, array in arrays.items() if array is not None}
            axes = zip(arrays, self.objective.axes, strict=True)
            by_row = {k: axis for k, axis in axes if plan.by_row and k in data and axis is not None}
            is_compiled = self._compiles and (self.each or has_recurrence(vector))
            crowd = (_CROWD if plan.by_row else crowd) * is_compiled
            route = Traced(vector, data, by_row, plan.axes[part], crowd, self.workers)
            self._traced[vector, part] = route
        return self._traced[vector, part]

    @functools.cached_property
    def _taped(self) -> Taped:
        return Taped(self.model, self.objective, self.weights, self.shapes)


def _summed(count: int, blocks: Iterable[tuple[tl.Array, tl.Array]]) -> tl.Array:
    """Add up each point's units."""
    total = None
    for at, found in blocks:
        total = np.zeros((count, *found.shape[2:])) if total is None else total
        total[at] += found.sum(1)
    assert total is not None
    return total


def _pieces(numbers: tl.Array, most: int) -> list[tl.Array]:
    return [numbers[start : start + most] for start in range(0, len(numbers), most)]
