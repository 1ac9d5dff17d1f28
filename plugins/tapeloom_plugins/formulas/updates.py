"""What an optimizer or a schedule computes, traced from the code that a trainer runs.

That code takes the rate and the count for plain numbers: it branches on them, and hands them to
`min` and to `math`. So it is run once for each way that it can go, and the results are merged.
"""

import functools
import itertools
from collections.abc import Callable, Mapping

from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom_plugins.formulas.expressions import FLOAT, INTEGER, Expression, leaf
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.operations import cast, elementwise, reshape
from tapeloom_plugins.formulas.patching import taking_free_sizes
from tapeloom_plugins.formulas.recording import Outputs, expressions_of, record
from tapeloom_plugins.formulas.tracer import Tracer, as_dtype, expression_of, refuse, session

RATE, COUNT = leaf("rate", ()), leaf("count", (), INTEGER)
"""An update's learning rate, and its number from 1. What follows from them alone needs float64."""
_MOST_QUESTIONS = 10_000


def trace_update(
    optimizer: tl.Optimizer,
    name: str,
    parameter: tl.Spec,
    slots: Mapping[str, tl.Spec],
    precision: DTypeLike,
    shared: Mapping[str, tl.Spec] = {},
) -> Outputs:
    """Return the `parameter`, each `slot NAME` and each `shared NAME` after one update.

    The leaves are those before it, `gradient`, `RATE` and `COUNT`. Sizes may be free.
    """

    def run() -> Outputs:
        def array(name: str, spec: tl.Spec) -> tl.Array:
            return Tracer(leaf(name, spec.shape, as_dtype(spec.dtype)))  # type: ignore[return-value]

        state = {slot: array(f"slot {slot}", spec) for slot, spec in slots.items()}
        weights, gradient = array("parameter", parameter), array("gradient", parameter)
        common = {slot: array(f"shared {slot}", spec) for slot, spec in shared.items()}
        numbers = Tracer(RATE), Tracer(COUNT)
        update = tl.Update(xp, name, weights, gradient, dict(state), *numbers, common)  # type: ignore[arg-type]
        optimizer.update(update)
        if any(state.get(slot) is not array for slot, array in update.state.items()):
            refuse("it replaces its state. Assign with `array[...] = value`")
        arrays = {f"slot {k}": v for k, v in state.items()}
        arrays |= {f"shared {k}": v for k, v in common.items()}
        return expressions_of({"parameter": weights} | arrays)

    return _record_every_way(optimizer.update, precision, run)


def trace_number(
    function: Callable[..., float], precision: DTypeLike, *arguments: object
) -> Expression:
    """Return the float that a function gives. Each expression in `arguments` is a number to it."""

    def run() -> Outputs:
        given = (Tracer(each) if isinstance(each, Expression) else each for each in arguments)
        return {"": cast(expression_of(function(*given)), FLOAT)}

    return _record_every_way(function, precision, run)[""]


def _record_every_way(
    method: Callable[..., object], precision: DTypeLike, run: Callable[[], Outputs]
) -> Outputs:
    asked = itertools.count()

    def explore(given: list[tuple[Expression, bool]]) -> Outputs:
        """Run with these answers and "no" to all else, and then with each later one changed."""
        answers, current = dict(given), session.get()

        def decide(question: Expression) -> bool:
            if next(asked) > _MOST_QUESTIONS:
                refuse("it branches in too many ways. Use np.where(condition, a, b)")
            return answers.setdefault(cast(reshape(question, ()), as_dtype(bool)), False)

        assert current is not None
        current.decide = decide
        results, taken = run(), list(answers.items())
        for at in reversed(range(len(given), len(taken))):
            others = explore([*taken[:at], (question := taken[at][0], True)])
            merge = _merger(question)
            results = {name: merge(others[name], result) for name, result in results.items()}
        return results

    with taking_free_sizes():
        return record(method, precision, lambda: explore([]))


def _merger(condition: Expression) -> Callable[[Expression, Expression], Expression]:
    """Return a `where` that chooses as early as it can, so that work in common is done once."""

    def outline(x: Expression) -> object:
        return x.operation, x.setting, x.shape, x.dtype, [(o.shape, o.dtype) for o in x.operands]

    @functools.cache
    def merge(a: Expression, b: Expression) -> Expression:
        if a is b or not a.operands or outline(a) != outline(b):
            return elementwise("where", condition, a, b)
        return a.on(map(merge, a.operands, b.operands))

    return merge
