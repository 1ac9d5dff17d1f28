"""Imported branches and loops that a gradient crosses.

A body's sizes may follow its own values, and a branch may fail where it is not taken. So a body is
traced only where it is written, inside its `If` or `Scan`, and its gradient runs it again.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import onnx
from onnx import helper

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formats.onnx.exporting.bodies import Inner, bodies_of
from tapeloom_plugins.formats.onnx.exporting.writing import Export, declare
from tapeloom_plugins.formats.onnx.training.forward import Forward
from tapeloom_plugins.formulas import nested, scans
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import Expression, held_as, leaf, traced_as
from tapeloom_plugins.layers.control.loop import Loop


class ForwardWithBodies(Forward):
    """A writer that lets gradients through branches and loops too."""

    def write_node(self, node: Node) -> list[str]:
        if node.name not in self._crossed or not bodies_of(node):
            return super().write_node(node)
        outputs = _trace(self, node, [self.expression(str(name)) for name in node.inputs])
        self._traced.update(zip(node.outputs, outputs, strict=True))
        return list(self.write(node.name, dict(enumerate(outputs))).values())


def _trace(forward: Forward, node: Node, inputs: Sequence[Expression]) -> list[Expression]:
    bodies, layer = bodies_of(node), node.layer
    forward.check_bodies(node, bodies)
    shown = map(
        forward.specs.__getitem__, bodies[0].results if isinstance(layer, Loop) else node.outputs
    )
    likes = [leaf(None, spec.shape, traced_as(spec.dtype, forward.dtype)) for spec in shown]
    graph = _Bodies(forward, node, bodies, likes)
    if not isinstance(layer, Loop):
        return nested.results(graph, inputs)
    first, second = layer.states, layer.states + layer.sequences

    def step(states: scans.Several, entries: scans.Several) -> tuple[scans.Several, scans.Several]:
        found = nested.results(graph, [*states, *entries, *inputs[second:]])
        return found[:first], found[first:]

    found = scans.scan(step, inputs[:first], inputs[first:second], inputs[first].shape[0])
    return [*found.finals, *found.outputs]


@attrs.frozen(eq=False)
class _Bodies:
    """A loop's step or both sides of a branch, or with `seeded` their gradient: a `Nested`."""

    forward: Forward
    node: Node
    bodies: Sequence[Inner]
    likes: Sequence[Expression]
    seeded: Sequence[int] = ()
    wanted: Sequence[int] = ()

    def reversed(self, seeded: Sequence[int], wanted: Mapping[int, Expression]) -> Self:
        return attrs.evolve(self, likes=list(wanted.values()), seeded=seeded, wanted=list(wanted))

    def write(self, export: Export, names: Sequence[str]) -> list[str]:
        """Write it on these operands, and return its results."""
        if len(self.bodies) == 1:
            return self._write_body(export, self.bodies[0], names)
        then, otherwise = (self._branch(export, inner, names) for inner in self.bodies)
        count = len(self.likes)
        return export.add_many("If", count, names[0], then_branch=then, else_branch=otherwise)

    def _branch(self, export: Export, inner: Inner, names: Sequence[str]) -> onnx.GraphProto:
        inside, draft = export.inside()
        ends = [inside.add("Identity", name) for name in self._write_body(inside, inner, names)]
        dtypes = (held_as(x.dtype, self.forward.dtype) for x in self.likes)
        outputs = map(declare, ends, dtypes, ([None] * x.ndim for x in self.likes))
        return helper.make_graph(draft.nodes, draft.fresh(f"{self.node.name}/body"), [], [*outputs])

    def _write_body(self, export: Export, inner: Inner, names: Sequence[str]) -> list[str]:
        writer, values = (
            self.forward.inside(export.draft),
            dict(zip(inner.sources, inner.inputs, strict=True)),
        )
        for at, value in values.items():  # A copy keeps apart two inputs that are one value.
            writer.bind(
                value, export.add("Identity", names[at]) if at in self.wanted else names[at]
            )
        results, sources = (
            [inner.results[at] for at in self.seeded],
            [values[at] for at in self.wanted],
        )
        writer.run(inner.nodes, (), results, sources)
        for place, reason in writer.problems.items():
            owner = f"of {self.node} cannot be written. It " * bool(self.seeded)
            raise tl.UsageError(f"{owner}holds {place}, which {reason}")
        if not self.seeded:
            return [writer.names[value] for value in inner.results]
        pairs = zip(results, names[len(self.node.inputs) :], strict=True)
        seeds = [(writer.expression(k), writer.given(name, writer.specs[k])) for k, name in pairs]
        found = gradients(seeds, list(map(writer.expression, sources)))
        return list(writer.write(f"{self.node.name}/gradient", dict(enumerate(found))).values())
