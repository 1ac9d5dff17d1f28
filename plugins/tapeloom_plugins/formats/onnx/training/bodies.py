"""Imported branches and loops that a gradient crosses.

A body's sizes may follow its own values, and a branch may fail where it is not taken. So a body is
traced only where it is written, inside its `If` or `Scan`, and its gradient runs it again.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formats.onnx.exporting.specs import Inner
from tapeloom_plugins.formats.onnx.exporting.writing import Export
from tapeloom_plugins.formats.onnx.training.forward import Forward
from tapeloom_plugins.formulas import nested, scans
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import Expression, leaf, traced_as
from tapeloom_plugins.layers.control.loop import Loop


class ForwardWithBodies(Forward):
    """A writer that lets gradients through branches and loops too."""

    def write_nesting(self, node: Node, export: Export, bodies: Sequence[Inner]) -> list[str]:
        if node.name not in self._crossed:
            return super().write_nesting(node, export, bodies)
        outputs = _trace(self, node, bodies)
        self._traced.update(zip(node.outputs, outputs, strict=True))
        return self.write(node.name, outputs)


def _trace(forward: Forward, node: Node, bodies: Sequence[Inner]) -> list[Expression]:
    layer, inputs = node.layer, [forward.expression(str(name)) for name in node.inputs]
    shown = [
        forward.specs[k] for k in (bodies[0].results if isinstance(layer, Loop) else node.outputs)
    ]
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
        write = functools.partial(
            self._write_gradient if self.seeded else self._write_values, names
        )
        return export.branch(names[0], write, self.likes) if self.bodies[1:] else write(export, 0)

    def _write_values(self, names: Sequence[str], export: Export, side: int) -> list[str]:
        return self.forward.inside(export, self.bodies[side], names).write_body(self.bodies[side])

    def _write_gradient(self, names: Sequence[str], export: Export, side: int) -> list[str]:
        # A copy keeps apart two inputs that are one value.
        own = [export.add("Identity", k) if at in self.wanted else k for at, k in enumerate(names)]
        writer = self.forward.inside(export, inner := self.bodies[side], own)
        results = [inner.results[at] for at in self.seeded]
        sources = [inner.inputs[at] for at in self.wanted]
        writer.mark(inner.nodes, results, sources)
        try:
            writer.write_body(inner)
        except tl.UsageError as error:
            raise tl.UsageError(f"of {self.node} cannot be written. It {error}") from error
        pairs = zip(results, names[len(self.node.inputs) :], strict=True)
        seeds = [(writer.expression(k), writer.given(name, writer.specs[k])) for k, name in pairs]
        found = gradients(seeds, list(map(writer.expression, sources)))
        return writer.write(f"{self.node.name}/gradient", found)
