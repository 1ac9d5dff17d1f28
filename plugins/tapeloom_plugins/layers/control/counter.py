"""The layer that works out, at binding, how many steps a loop takes."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Node, Passes, sizes, with_unknown_value
from tapeloom_plugins.layers.control.body import (
    Body,
    Inlining,
    Nesting,
    as_body,
    cache_key,
    float_type,
)
from tapeloom_plugins.layers.control.nested import in_order, model_of, nested_passes

MOST_STEPS = 1_000_000
"""The largest trip count that is taken for a bound. Exporters write a vast one for "none"."""
MOST_TESTS = 50_000
"""The bound on a loop that only its condition can stop."""


@attrs.frozen
class LoopCounter(Nesting):
    """Called on (limit, condition, *counters, *values), all of which are known at binding.

    It repeats a body from (step, *counters, *values) to (condition, *counters, *reports), while
    the condition holds and at most `limit` times. It gives the steps' numbers, the final counters,
    and each report stacked over the steps.

    Attributes:
        body: The part of a loop's step that decides whether there is another.
        counters: How many values go from step to step.
    """

    body: Body = attrs.field(converter=as_body, repr=False)
    counters: tl.NonNegative[int] = 0

    @property
    def value_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(range(1 + len(self.body.inputs)))

    def inlined_nodes(
        self, node: Node, inputs: Sequence[tl.Spec], dtype: DTypeLike
    ) -> list[Node] | None:
        if any(spec.is_free for spec in inputs):
            return None
        try:
            if any(spec.value is None for spec in inputs):
                raise tl.UsageError(
                    "needs its number of steps to follow from constants and shapes."
                )
            results = _counted(self, cache_key(inputs), np.dtype(dtype))
        except tl.UsageError as error:
            raise tl.UsageError(f"{node} {error}") from None
        parts = Inlining(node)
        return parts.giving(list(map(parts.constant, results)))

    def output(self, *inputs: tl.Spec) -> tuple[tl.Spec, ...]:
        dtype = float_type(inputs)
        if not any(spec.is_free for spec in inputs):
            return self._alone(len(inputs), len(self.body.outputs)).output_specs(inputs, dtype)
        condition, *results = self.body.output_specs(self.step_specs(inputs), dtype)
        tests = inputs[1], condition
        always = all(not s.is_free and s.value is not None and s.value.all() for s in tests)
        steps = sizes.maximum(inputs[0].value.item(), 0) if always else sizes.Size.unknown()  # type: ignore[union-attr]
        reports = (spec.with_shape(steps, *spec.shape) for spec in results[self.counters :])
        return (tl.Spec((), "int64").with_shape(steps), *results[: self.counters], *reports)

    def step_specs(self, inputs: Sequence[tl.Spec]) -> list[tl.Spec]:
        """Return what holds of the body's inputs at every step."""
        moving = [tl.Spec((), "int64"), *inputs[2 : 2 + self.counters]]
        return [*map(with_unknown_value, moving), *inputs[2 + self.counters :]]

    def prepare(self, call: tl.Call) -> Passes:
        return nested_passes(self._alone(len(call.inputs), len(call.outputs)), call)


@functools.lru_cache(64)  # Bindings for other batch sizes ask the same.
def _counted(layer: LoopCounter, known: tuple[Any, ...], dtype: DTypeLike) -> list[tl.Array]:
    (limit, going, *given), body, count = (spec for spec, _ in known), layer.body, layer.counters
    if limit.size != 1 or going.size != 1:
        raise tl.UsageError(f"expects one trip count and one condition, but got {limit}, {going}.")
    most = max(0, int(limit.value.item())) if going.value.item() else 0
    moving = [tl.Spec((), "int64"), *(spec.with_shape(*spec.shape) for spec in given[:count])]
    condition, *results = body.output_specs([*moving, *given[count:]], dtype)
    if results[:count] != moving[1:] or condition.size != 1:
        raise tl.UsageError("needs one condition, and counters that keep their shapes.")
    if condition.value is not None and not condition.value.item():
        most = min(most, 1)
    elif condition.value is not None and most > MOST_STEPS:
        raise _unbounded(MOST_STEPS)
    if condition.value is not None and not results:
        return [np.arange(most, dtype="int64")]

    model = model_of(body, (*moving, *given[count:]), dtype, "numpy")
    counters, rows, is_going = [spec.value for spec in given[:count]], list[Any](), True
    while is_going and len(rows) < most:
        if len(rows) == MOST_TESTS and most > MOST_STEPS:
            raise _unbounded(MOST_TESTS)
        feed = dict(zip(body.inputs, (np.int64(len(rows)), *counters), strict=False))
        found = in_order(model.predict(feed))
        is_going, counters = found[0].item(), found[1 : 1 + count]
        rows.append(found[1 + count :])
    stacks = [
        np.array([row[at] for row in rows], spec.dtype).reshape(len(rows), *spec.shape)
        for at, spec in enumerate(results[count:])
    ]
    return [np.arange(len(rows), dtype="int64"), *counters, *stacks]


def _unbounded(bound: int) -> tl.UsageError:
    return tl.UsageError(
        f"does not stop within {bound:,} steps, and no loop runs without a bound. Give it a "
        f"trip count of at most {MOST_STEPS:,}."
    )
