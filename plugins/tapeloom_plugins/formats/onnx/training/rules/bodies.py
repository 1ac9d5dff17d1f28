"""Gradients of the operators that hold graphs: a Scan, which is how every cell is written, and If.

The backward body repeats the forward one, so a Scan keeps only its state from each step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx
from onnx import helper

from tapeloom_plugins.formats.onnx.exporting.writing import declare
from tapeloom_plugins.formats.onnx.training.backward import Back, Backward, Rule
from tapeloom_plugins.formats.onnx.training.values import needed


class _Body:
    """The backward pass of a body, as a graph of its own."""

    def __init__(self, back: Back, forward: onnx.GraphProto, sources: Iterable[str]) -> None:
        self._forward, self._values = forward, back.values
        self.export, self._draft = back.export.inside()
        varying = back.values.varying(forward.node, sources)
        self._backward = Backward(back.backward.rules, back.values, varying)

    def fresh(self, like: str) -> str:
        """Return the name of a new input."""
        return self._draft.fresh(f"{like}/gradient")

    def differentiate(self, seeds: Iterable[tuple[str, str]]) -> Callable[[str], str]:
        """Go back from pairs of an output and its gradient. Return the look-up of gradients."""
        for output, seed in seeds:
            self._backward.give(self.export, output, seed)
        self._backward.through(self.export, self._forward.node)
        return lambda name: self._backward.gradient_of(self.export, name)

    def graph(
        self, inputs: Mapping[str, str], outputs: Sequence[tuple[str, str]]
    ) -> onnx.GraphProto:
        """Return the graph. Each input and output comes with a forward value of its dtype."""

        def declared(name: str, like: str) -> onnx.ValueInfoProto:
            shape = self._values.shape(like)  # ONNX Runtime's Scan needs ranks, but not sizes.
            return declare(name, self._values.dtype(like), shape and [None] * len(shape))

        results = {self.export.add("Identity", name): like for name, like in outputs}
        taken, given = ([declared(*pair) for pair in side.items()] for side in (inputs, results))
        nodes = needed([*self._forward.node, *self._draft.nodes], results)
        name = f"{self._forward.name}/backward"
        return helper.make_graph(nodes, name, taken, given, self._forward.initializer)


def _stacked_states(back: Back, count: int) -> list[str]:
    """Make a forward Scan also give its state before each step, in the order of the steps."""
    node, (step, draft) = back.operation.node, back.export.inside()
    attributes = {attribute.name: attribute for attribute in node.attribute}
    body, stacks = attributes["body"].g, []
    for state in body.input[:count]:
        copy = step.add("Identity", state.name)
        body.output.append(declare(copy, back.values.dtype(state.name), None))
        stacks.append(draft.fresh(f"{state.name}/steps"))
    body.node.extend(draft.nodes)
    node.output.extend(stacks)
    for name in attributes.keys() & {"scan_output_directions", "scan_output_axes"}:
        attributes[name].ints.extend([0] * count)
    return stacks


def _scan_gradients(back: Back) -> dict[int, str]:
    """Scan the other way, carrying the state's gradient and the sums for what the body captures."""
    operation, outer, forward = back.operation, back.backward, back.setting("body")
    ins, outs = ([value.name for value in side] for side in (forward.input, forward.output))
    count = len(ins) - back.setting("num_scan_inputs")
    states = [at for at in range(count) if back.values.dtype(ins[at]).kind == "f"]
    varying = [at for at, name in enumerate(operation.inputs) if name in outer.varying]
    scanned = [at for at in varying if count <= at < len(ins)]
    captured = [at for at in varying if at >= len(ins)]
    seeded = [at for at in range(count, len(outs)) if operation.outputs[at] in outer.gradients]
    ins += operation.inputs[len(ins) :]

    def layout(side: str, places: Iterable[int], setting: str) -> list[int]:
        given = back.setting(f"scan_{side}_{setting}")
        return [given[at - count] if given else 0 for at in places]

    def reading(setting: str) -> list[int]:
        inputs = layout("input", range(count, len(forward.input)), setting)
        return [*[0] * count, *inputs, *layout("output", seeded, setting)]

    body = _Body(back, forward, (ins[at] for at in (*states, *scanned, *captured)))
    seeds = {at: body.fresh(outs[at]) for at in (*states, *seeded)}
    sums = {at: body.fresh(ins[at]) for at in captured}
    gradient_of = body.differentiate((outs[at], seed) for at, seed in seeds.items())
    inputs = {seeds[at]: ins[at] for at in states} | {sums[at]: ins[at] for at in captured}
    inputs |= {name: name for name in ins[: len(forward.input)]}
    inputs |= {seeds[at]: outs[at] for at in seeded}
    found = {at: gradient_of(ins[at]) for at in (*states, *captured, *scanned)}
    found |= {at: body.export.add("Add", sums[at], found[at]) for at in captured}
    results = back.export.add_many(
        "Scan",
        len(found),
        *(outer.gradient_of(back.export, operation.outputs[at]) for at in states),
        *(back.filled(ins[at], 0) for at in captured),
        *_stacked_states(back, count),
        *operation.inputs[count : len(forward.input)],
        *(outer.gradients[operation.outputs[at]] for at in seeded),
        body=body.graph(inputs, [(name, ins[at]) for at, name in found.items()]),
        num_scan_inputs=len(reading("axes")),
        scan_input_axes=reading("axes"),
        scan_input_directions=[1 - way for way in reading("directions")],
        scan_output_axes=layout("input", scanned, "axes") or None,
        scan_output_directions=[1 - way for way in layout("input", scanned, "directions")] or None,
    )
    return dict(zip(found, results, strict=True))


def _if_gradients(back: Back) -> dict[int, str]:
    operation, outer = back.operation, back.backward
    wanted = {at: name for at, name in enumerate(operation.inputs) if name in outer.varying}
    branches = {}
    for key in ("then_branch", "else_branch"):
        body = _Body(back, back.setting(key), wanted.values())
        pairs = zip(back.setting(key).output, operation.outputs, strict=True)
        gradient_of = body.differentiate(
            (inner.name, outer.gradients[name]) for inner, name in pairs if name in outer.gradients
        )
        branches[key] = body.graph({}, [(gradient_of(name), name) for name in wanted.values()])
    results = back.export.add_many("If", len(wanted), back.x, **branches)
    return dict(zip(wanted, results, strict=True))


def _at_once(gradients: Callable[[Back], dict[int, str]]) -> Rule:
    def rule(back: Back, position: int) -> str:
        back.shared = back.shared or gradients(back)
        return str(back.shared[position])

    return rule


RULES: dict[str, Rule] = {"Scan": _at_once(_scan_gradients), "If": _at_once(_if_gradients)}
