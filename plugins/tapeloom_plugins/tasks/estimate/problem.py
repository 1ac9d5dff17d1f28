"""A model, a loss and data, as a loss and its derivatives at many points at once."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom.extend import checked
from tapeloom.internal import Objective, Weights, check_within
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.tasks.estimate.parts import read_parts
from tapeloom_plugins.tasks.estimate.planning import plan_for
from tapeloom_plugins.tasks.estimate.routes import Taped, Traced
from tapeloom_plugins.tasks.estimate.tracing import (
    DIRECTION,
    POINT,
    Quantity,
    Tracing,
    along_direction,
    has_recurrence,
)
from tapeloom_plugins.tasks.estimate.vectors import pack

_MOST_ELEMENTS = 2**18  # In the arrays of one call, so that they stay in the cache.
_CROWD = 1024  # Rows always get the code for many, so that their rounding is always the same.
_OPEN = -np.inf, np.inf
_DIFFERENCE = 6e-6  # The cube root of float64's precision, at which central differences do best.


class _Call(NamedTuple):
    """Some of the points, as positions among those given, each with its unit of one part."""

    part: int
    points: tl.Array
    units: tl.Array | None


class Problem:
    """What is minimised, in float64. A *fit* is to all the data, or with `each` to one row.

    Its methods take `points`, (count, parameters), and `fits`, the number of each one's fit.

    Attributes:
        shapes: Those of the parameters that are estimated, by name.
        start: Their present values, as a vector. `low` and `high` are their bounds.
        fits: The fits' numbers, with those of the same shapes together.
        is_least_squares: Whether the loss is a sum of squared residuals.
    """

    def __init__(self, model: tl.Model, loss: object, data: object, *, each: bool = False) -> None:
        checked("The model to estimate", model, tl.Model)
        objective = Objective(model.graph, loss, ())
        self.each, self.objective = each, objective
        backend = None if model.backend.xp is np else "numpy"
        self.model, declared = (
            model.clone(dtype="float64", backend=backend),
            objective.graph.parameters,
        )
        self.weights = weights = Weights(self.model, declared)
        free = {str(p.name): p for p in declared if p.trainable and not p.statistic}
        self.shapes = {name: p.shape for name, p in free.items()}
        if not any(map(math.prod, self.shapes.values())):
            raise tl.UsageError("There is nothing to estimate: no parameter is trainable.")
        self.low, self.high = (
            pack(np.full(p.shape, (p.bounds or _OPEN)[end]) for p in free.values())
            for end in (0, 1)
        )
        first = pack(weights[name] for name in free)
        self.start = first.clip(self.low, self.high)
        for name in free.keys() & weights.bounds.keys() if (self.start != first).any() else ():
            check_within(
                f"The parameter {name!r}", weights[name].astype(model.dtype), weights.bounds[name]
            )
        self.is_least_squares = all(type(x) is tl.losses.MSE for x in objective.losses.values())
        self.parts = read_parts(objective, data, model.seed, each=each)
        numbers = np.concatenate([part.numbers for part in self.parts])
        self.fits = numbers if each else np.zeros(1, int)
        self._places = numbers.argsort()  # Where each row lies when the parts are put end to end.
        self._edges = np.cumsum([0, *(len(part.numbers) for part in self.parts)])
        self._compiles, self._threads = (
            self.model.backend.name == "numba",
            self.model.backend.threads,
        )
        self._plan = plan_for(
            model, Tracing(objective, self.shapes), self.parts, weights, each=each
        )
        self._traced: dict[tuple[Expression, int], Traced] = {}

    def loss(self, points: tl.Array, fits: tl.Array) -> tuple[tl.Array, tl.Array]:
        """Return the losses, (count,), and their gradients, (count, parameters)."""
        totals = self._summed(fits, 1, lambda call: self._values("total", call, points))
        return totals[:, 0], totals[:, 1:]

    def count(self, points: tl.Array, fits: tl.Array) -> tl.Array:
        """Return how many items have any weight."""
        return self._summed(fits, 1, lambda call: self._values("counted", call, points).sum(1))

    def hessian(
        self, points: tl.Array, fits: tl.Array, directions: tl.Array | None = None
    ) -> tl.Array:
        """Return the Hessians, or their products with `directions`, (directions, parameters)."""
        directions = np.eye(len(self.start)) if directions is None else directions
        found = self._summed(
            fits, len(directions), lambda call: self._slopes("total", call, points, directions)
        )
        return found[:, :, 1:]

    def outer_product(self, name: Quantity, points: tl.Array, fits: tl.Array) -> tl.Array:
        """Return JᵀJ, where J is the Jacobian of the items' losses or residuals."""

        def product(call: _Call) -> tl.Array:
            slopes = self._slopes(name, call, points, np.eye(len(self.start)))
            return slopes @ slopes.mT

        return self._summed(fits, len(self.start), product)

    def jacobian(self, name: Quantity, point: tl.Array) -> tl.Array:
        """Return J, (items, parameters), for the one fit to all the data."""
        size = len(self.start)
        calls = self._calls(self.fits, size)
        blocks = (self._slopes(name, call, point[None], np.eye(size)) for call in calls)
        return np.concatenate([block.mT.reshape(-1, size) for block in blocks])

    @property
    def is_exact(self) -> bool:
        """Whether second derivatives come from forward mode, and not from differences."""
        total = self._plan.vectors.get("total")
        return bool(total and along_direction(total, len(self.start)))

    @property
    def workers(self) -> int:
        """How many threads may each work on a `share` of their own. The tape serves only one."""
        return self._threads if self._plan.vectors and self._compiles else 1

    def share(self, workers: int) -> "Problem":
        """Return the same problem with buffers of its own, for one of so many threads."""
        if not self._plan.vectors:
            return self
        own = copy.copy(self)
        own._traced, own._threads = {}, self._threads // workers
        return own

    def _summed(self, fits: tl.Array, repeats: int, run: Callable[[_Call], tl.Array]) -> tl.Array:
        """Add up, for each point, what `run` gives for its units."""
        total = None
        for call in self._calls(fits, repeats):
            found = run(call)
            total = np.zeros((len(fits), *found.shape[1:])) if total is None else total
            if self.each or call.units is None:
                total[call.points] += found
            else:  # All are the same point.
                total[call.points[0]] += found.sum(0)
        assert total is not None
        return total

    def _calls(self, fits: tl.Array, repeats: int) -> Iterator[_Call]:
        """Yield the work for some fits, in pieces that are small even at so many `repeats`."""
        places, everyone = self._places[fits], np.arange(len(fits))
        homes = self._edges.searchsorted(places, "right") - 1
        for part in np.unique(homes).tolist() if self.each else range(len(self.parts)):
            numbers, arrays = self.parts[part]
            size = sum(array.size for array in arrays if array is not None)
            size = size // (len(numbers) if self._plan.by_row else 1) + len(self.start)
            most = max(
                1, 16 // repeats, _MOST_ELEMENTS // (size * repeats) // 8 * 8
            )  # Whole vectors.
            if self.each or not self._plan.by_row:
                for points in _pieces(everyone[homes == part] if self.each else everyone, most):
                    units = places[points] - self._edges[part] if self.each else None
                    yield _Call(part, points, units)
            else:
                runs = _pieces(np.arange(len(numbers)), most)
                for point, units in itertools.product(everyone, runs):
                    yield _Call(part, np.full(len(units), point), units)

    def _values(self, name: Quantity, call: _Call, points: tl.Array) -> tl.Array:
        if vector := self._plan.vectors.get(name):
            route = self._route(vector, call.part, 1)
            return route.run({POINT: points[call.points]}, call.units)
        return self._taped.run(name, self.parts[call.part], points[call.points], call.units)

    def _slopes(
        self, name: Quantity, call: _Call, points: tl.Array, directions: tl.Array
    ) -> tl.Array:
        """Return a quantity's derivatives along some directions: (points, directions, elements)."""
        vector, count = self._plan.vectors.get(name), len(directions)
        units = None if call.units is None else call.units.repeat(count)
        at, ways = points[call.points.repeat(count)], np.tile(directions, (len(call.points), 1))
        if tangent := vector and along_direction(vector, len(self.start)):
            found = self._route(tangent, call.part, count).run({POINT: at, DIRECTION: ways}, units)
        else:
            repeated = _Call(call.part, np.arange(len(at)), units)
            found = self._differences(functools.partial(self._values, name, repeated), at, ways)
        return found.reshape(len(call.points), count, -1)

    def _differences(
        self, values: Callable[[tl.Array], tl.Array], points: tl.Array, ways: tl.Array
    ) -> tl.Array:
        """Return central differences, which become one-sided at a bound."""
        sizes = np.maximum(abs(points), 1e-2 * np.where(self.start == 0, 1, abs(self.start)))
        step = _DIFFERENCE / (abs(ways) / sizes).max(1, keepdims=True, initial=1e-300)
        ends = [points + step * ways, points - step * ways]
        fit = [((self.low <= end) & (end <= self.high)).all(1, keepdims=True) for end in ends]
        ahead, behind = (own | ~other for own, other in (fit, fit[::-1]))
        above, below = (
            values(np.where(*x, points)) for x in zip((ahead, behind), ends, strict=True)
        )
        return (above - below) / (step * (1 * ahead + behind))  # type: ignore[no-any-return]

    def _route(self, vector: Expression, part: int, crowd: int) -> Traced:
        if (vector, part) not in self._traced:
            names = [source.name for source in self.objective.graph.inputs]
            arrays = zip(names, self.parts[part].arrays, strict=True)
            data = {**self.weights} | {name: array for name, array in arrays if array is not None}
            axes = zip(names, self.objective.axes, strict=True)
            by_row = {name: axis for name, axis in axes if self._plan.by_row and axis is not None}
            is_compiled = self._compiles and (self.each or has_recurrence(vector))
            crowd = (_CROWD if self._plan.by_row else crowd) * is_compiled
            free, threads = self._plan.axes[part], self._threads
            self._traced[vector, part] = Traced(vector, data, by_row, free, crowd, threads)
        return self._traced[vector, part]

    @functools.cached_property
    def _taped(self) -> Taped:
        return Taped(self.model, self.objective, self.weights, list(self.shapes))


def _pieces(numbers: tl.Array, most: int) -> list[tl.Array]:
    return [numbers[start : start + most] for start in range(0, len(numbers), most)]
