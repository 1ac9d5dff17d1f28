"""The layer that runs any body over sequences."""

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
    float_type,
    merged,
)
from tapeloom_plugins.layers.control.nested import nested_passes
from tapeloom_plugins.layers.control.sweeping import swept

MOST_NODES = 100_000
"""How many nodes a loop may be written out as. Binding them takes time and memory."""


@attrs.frozen
class Loop(Nesting):
    """Called on (*states, *sequences, *values): the final states, and each step's outputs stacked.

    The body goes from the states, one entry of each sequence's first axis, and the values, to the
    next states and the step's outputs. At binding it becomes the step of a `Scan` if it can.
    If not, each step becomes nodes of its own, so shapes may follow the step's number.

    Attributes:
        body: One step.
        states: How many inputs are states.
        sequences: How many are sequences.
    """

    body: Body = attrs.field(converter=as_body, repr=False)
    states: tl.NonNegative[int]
    sequences: tl.Positive[int]

    @functools.cached_property
    def value_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        found: set[int] = set()
        while (more := self.body.deciding([at for at in found if at < self.states])) - found:
            found |= more
        return tuple(found)

    @functools.cached_property
    def shape_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(set(range(self.states, len(self.body.inputs))) - self.body.read())

    @functools.cached_property
    def stochastic(self) -> bool:  # type: ignore[override]
        return self.body.draws_noise()

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...] | None:
        is_sequence = self.states <= position < self.states + self.sequences
        return tuple(range(inputs[position].ndim)) if self.states and is_sequence else None

    def outlines(self, node: Node) -> list[list[Node]]:
        return [self._steps(node, 1)]

    def inlined_nodes(
        self, node: Node, inputs: Sequence[tl.Spec], dtype: DTypeLike
    ) -> list[Node] | None:
        shapes = [spec.shape for spec in inputs[self.states :][: self.sequences]]
        if not shapes[0] or any(sizes.differ(shape[:1], shapes[0][:1]) for shape in shapes):
            raise tl.UsageError(f"{node} expects sequences of one length, but got {shapes}.")
        if any(spec.is_free for spec in inputs):
            return None
        if not (length := int(shapes[0][0])):
            return self._no_steps(node, inputs, dtype)
        if nodes := swept(node, self.body, self.states, self.sequences, inputs, np.dtype(dtype)):
            return nodes
        if length > (most := MOST_NODES // (len(self.body.parts) + 4)):
            raise tl.UsageError(
                f"{node} would take {length:,} steps. Its body cannot run as a scan, and "
                f"can be written out only {most:,} times. Give it shorter sequences."
            )
        return self._steps(node, length)

    def _steps(self, node: Node, length: int) -> list[Node]:
        """Return the nodes of the first steps, of which there is at least one."""
        parts, layers, rows = Inlining(node), tl.layers, []
        state: Sequence[Any] = node.inputs[: self.states]
        rest = node.inputs[self.states :]
        used = [parts.add(layers.Slice(0, length), name) for name in rest[: self.sequences]]
        entries = [parts.add_many(layers.Split(length, 0), length, name) for name in used]
        squeeze, unsqueeze = layers.Squeeze(0), layers.Unsqueeze(0)
        for time in range(length):
            given = [*state, *(parts.add(squeeze, each[time]) for each in entries)]
            results = parts.run(self.body, [*given, *rest[self.sequences :]], f"step {time}")
            state = results[: self.states]
            rows.append([parts.add(unsqueeze, name) for name in results[self.states :]])
        stacks = [parts.add(layers.Concatenate(0), *column) for column in zip(*rows, strict=True)]
        return parts.giving([*state, *stacks])

    def _no_steps(self, node: Node, inputs: Sequence[tl.Spec], dtype: DTypeLike) -> list[Node]:
        parts, entries = Inlining(node), list(inputs)
        for at in range(self.states, self.states + self.sequences):
            shape, own = inputs[at].shape[1:], inputs[at].dtype
            entries[at] = tl.Spec(shape, own, np.zeros(shape, own))
        stacks = []
        if len(node.outputs) > self.states:
            shown = self.body.output_specs(entries, dtype)[self.states :]
            stacks = [parts.constant(np.zeros((0, *spec.shape), spec.dtype)) for spec in shown]
        return parts.giving([*node.inputs[: self.states], *stacks])

    def output(self, *inputs: tl.Spec) -> tuple[tl.Spec, ...]:
        dtype = float_type(inputs)
        if not any(spec.is_free for spec in inputs):
            return self._alone(len(inputs), len(self.body.outputs)).output_specs(inputs, dtype)
        given = self.step_specs(inputs)
        results = self.body.output_specs(given, dtype)
        states = map(merged, given, results[: self.states])
        length = inputs[self.states].shape[0]
        return (*states, *(s.with_shape(length, *s.shape) for s in results[self.states :]))

    def step_specs(self, inputs: Sequence[tl.Spec]) -> list[tl.Spec]:
        """Return what holds of the body's inputs at every step."""
        moving = [spec.with_shape(*spec.shape) for spec in inputs[: self.states]]
        moving += [s.with_shape(*s.shape[1:]) for s in inputs[self.states :][: self.sequences]]
        known = (
            with_unknown_value(s) if at in self.value_inputs else s for at, s in enumerate(moving)
        )
        return [*known, *inputs[len(moving) :]]

    def prepare(self, call: tl.Call) -> Passes:
        return nested_passes(self._alone(len(call.inputs), len(call.outputs)), call)
