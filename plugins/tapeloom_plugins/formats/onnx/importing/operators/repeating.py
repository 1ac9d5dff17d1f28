"""A loop between its translation and its layer, from which work can still be taken out."""

from collections.abc import Sequence

import attrs

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formats.onnx.importing.operators.branches import needed_by
from tapeloom_plugins.formats.onnx.importing.operators.lists import moved, rank_of
from tapeloom_plugins.formats.onnx.importing.translation import ScopedOperator
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.loop import Loop


@attrs.define
class Repetition:
    """The nodes of one step, and what they are given.

    Attributes:
        operator: The Loop or Scan.
        nodes: The step. Those that would give the same each time go before the loop at once.
        moving: The values that differ from step to step.
        states: By its name in the step, each state's initial value and its next one.
        sequences: By the name of its entry in the step, each sequence.
        shown: The values to stack over the steps.
        step: The name of the step's number, if that is among the entries.
    """

    operator: ScopedOperator
    nodes: list[Node]
    moving: set[str]
    states: dict[str, tuple[str, str]] = attrs.Factory(dict)
    sequences: dict[str, str] = attrs.Factory(dict)
    shown: list[str] = attrs.Factory(list)
    step: str | None = None

    def __attrs_post_init__(self) -> None:
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            if node.layer.stochastic or self.moving.intersection(node.reads()):
                self.moving.update(node.outputs)
                self.nodes.append(node)
            else:
                self.operator.nodes.append(node)
        self.operator.flush()

    def add(self, wanted: Sequence[str]) -> tuple[dict[str, str], list[str]]:
        """Add the layer. Return the final values of the `wanted` states, and the stacks."""
        if not wanted and not self.shown:
            return {}, []
        self._gather_in_advance()
        states = [name for name in self.states if name in wanted]
        while True:
            results = [*(self.states[name][1] for name in states), *self.shown]
            nodes, read = needed_by(results, self.nodes, self.sequences)
            if (more := [name for name in self.states if name in (*states, *read)]) == states:
                break
            states = more
        # The first sequence says how many steps there are, even if nothing reads it.
        entries = [name for at, name in enumerate(self.sequences) if name in read or not at]
        values = [name for name in read if name not in (*states, *entries)]
        layer = Loop(
            Body.of([*states, *entries, *values], nodes, results), len(states), len(entries)
        )
        inputs = [*(self.states[name][0] for name in states), *map(self.sequences.get, entries)]
        given = self.operator.add(layer, *inputs, *values, outputs=len(results))
        return dict(zip(states, given, strict=False)), list(given[len(states) :])

    def _gather_in_advance(self) -> None:
        """Make a sequence of each `x[index]` whose index is an entry, such as the step's number."""
        operator, layers = self.operator, tl.layers
        for node in self.nodes:
            if type(layer := node.layer) is not layers.Gather:
                continue
            x, index = map(str, node.inputs)
            if x in self.moving or index not in self.sequences or node.outputs[0] in self.sequences:
                continue
            operator.flush()
            axis, indices = layer.axis, self.sequences[index]
            rank, added = (
                rank_of(operator, x),
                1 if index == self.step else rank_of(operator, indices),
            )
            if axis and (rank is None or added is None):
                continue
            axis, rank = (axis % rank, rank + added - 1) if rank and added else (0, None)
            if index == self.step:
                length = operator.add(layers.Shape(), indices)
                entries = operator.add(layers.Slice(0, None, axis), x, None, length)
            else:
                entries = operator.add(layer, x, indices)
            self.sequences[node.outputs[0]] = moved(operator, entries, axis, 0, rank)
