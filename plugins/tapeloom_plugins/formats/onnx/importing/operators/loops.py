"""Loop and Scan: reading their bodies, and giving their outputs."""

import collections
from collections.abc import Mapping, Sequence

import onnx

import tapeloom as tl
from tapeloom.extend import sizes, with_unknown_value
from tapeloom_plugins.formats.onnx.importing.fusing import fuse_gelu
from tapeloom_plugins.formats.onnx.importing.operator import Results
from tapeloom_plugins.formats.onnx.importing.operators.counting import counted
from tapeloom_plugins.formats.onnx.importing.operators.lists import extended, moved, rank_of
from tapeloom_plugins.formats.onnx.importing.operators.repeating import Repetition
from tapeloom_plugins.formats.onnx.importing.translation import ScopedOperator
from tapeloom_plugins.formats.onnx.protos import names_read

_BACKWARD = {"axes": 0, "steps": -1}


def loop(operator: ScopedOperator) -> Results:
    """Loop."""
    graph, initial = operator.attribute("body"), list(map(str, operator.inputs[2:]))
    count, outputs = len(initial), [value.name for value in graph.output]
    if len(graph.input) != 2 + count or len(outputs) < 1 + max(count, operator.output_count):
        raise tl.UsageError(f"has a body whose inputs and outputs do not fit its {count} states.")
    step, going, *names = (value.name for value in graph.input)
    true = operator.add(tl.layers.Constant(True))
    operator.flush()

    # A state that is only handed on is a weight, and one that is only appended to is an output.
    condition, *outputs = _originals(graph, outputs)
    before, after = dict(zip(names, initial, strict=True)), dict(zip(names, outputs, strict=False))
    handed_on = {name: before[name] for name in names if after[name] == name}
    appends = _appends(graph, after)
    states = {
        name: (before[name], after[name]) for name in names if name not in handed_on | appends
    }
    shown = {at: outputs[at] for at in sorted(operator.used) if at >= count}
    shown |= {
        at: appends[names[at]].input[1]
        for at in operator.used - shown.keys()
        if names[at] in appends
    }

    lists = {node.output[0] for node in appends.values()}
    nodes = [node for node in graph.node if not lists.intersection(node.output)]
    nodes = [node for node in nodes if not lists.intersection(_originals(graph, node.output))]
    repetition, (*results, condition), _ = _translated(
        operator,
        nodes,
        states,
        [*shown.values(), condition],
        {step: with_unknown_value(tl.Spec((), "int64"))},
        handed_on | {going: true},
    )
    repetition.shown = results
    wanted = [names[at] for at in operator.used if at < count and names[at] in states]
    finals = counted(repetition, step, condition, true, wanted)
    last, stacks = repetition.add([name for name in wanted if name not in finals])
    found = dict(enumerate(map((handed_on | finals | last).get, names)))
    for at, stack in zip(shown, stacks, strict=True):
        found[at] = extended(operator, initial[at], stack) if at < count else stack
    return [found.get(at) for at in range(operator.output_count)]


def _originals(graph: onnx.GraphProto, names: Sequence[str]) -> list[str]:
    """Return the values that these are copies of."""
    copies: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "Identity" and not node.domain:
            copies[node.output[0]] = copies.get(node.input[0], node.input[0])
    return [copies.get(name, name) for name in names]


def _appends(graph: onnx.GraphProto, after: Mapping[str, str]) -> dict[str, onnx.NodeProto]:
    """Return each list that the body appends to and does not read, with the node that appends."""
    readers = collections.Counter(_originals(graph, [value.name for value in graph.output]))
    for node in graph.node:
        readers.update(_originals(graph, list(names_read(node))) * (node.op_type != "Identity"))
    return {
        node.input[0]: node
        for node in graph.node
        if node.op_type == "SequenceInsert" and not any(node.input[2:])
        if after.get(node.input[0]) == node.output[0]
        if readers[node.input[0]] == readers[node.output[0]] == 1
    }


def _translated(
    operator: ScopedOperator,
    nodes: Sequence[onnx.NodeProto],
    states: Mapping[str, tuple[str, str]],
    outputs: Sequence[str],
    entries: Mapping[str, tl.Spec | None],
    aliases: Mapping[str, str],
) -> tuple[Repetition, list[str], list[int | None]]:
    """Translate a body. Also return the values behind `outputs`, and their numbers of axes.

    `states` has each one's initial value and the body's output for it.
    """
    scope, asked = operator.scope, [*(after for _, after in states.values()), *outputs]
    given = {
        name: _at_any_step(scope.values.specs.get(first)) for name, (first, _) in states.items()
    }
    problems, changing = len(scope.problems), set[sizes.Size]()
    while True:  # Until a step keeps whatever was assumed of the states, and so all steps do.
        del scope.problems[problems:]
        inner = scope.subgraph(nodes, asked, {**given, **entries}, aliases)
        later = zip(given.items(), inner.specs, strict=False)
        if (wider := {name: _widened(old, new, changing) for (name, old), new in later}) == given:
            break
        given = wider
    repetition = Repetition(
        operator, list(fuse_gelu(inner.nodes, scope.stored)), {*given, *entries}
    )
    for (name, (initial, _)), result in zip(states.items(), inner.results, strict=False):
        repetition.states[name] = initial, result
    ranks = [
        spec.ndim if spec else rank_of(operator, name)
        for name, spec in zip(inner.results, inner.specs, strict=True)
    ]
    return repetition, inner.results[len(states) :], ranks[len(states) :]


def _at_any_step(initial: tl.Spec | None) -> tl.Spec | None:
    """Return a state's spec without its first value. A counter may still decide shapes."""
    if initial is None:
        return None
    is_counter = initial.value is not None and initial.dtype.kind == "i"
    return with_unknown_value(initial) if is_counter else initial.with_shape(*initial.shape)


def _widened(old: tl.Spec | None, new: tl.Spec | None, changing: set[sizes.Size]) -> tl.Spec | None:
    """Return what holds of a state before and after a step. Add its new sizes to `changing`."""
    if old is None or new is None:
        return old
    if old.ndim != new.ndim:
        if old.shape != (0,):
            return None
        old = new.with_shape(0, *new.shape[1:])  # An empty list takes the shape of its entries.
    pairs = list(zip(old.shape, new.shape, strict=True))
    fresh = {at: sizes.Size.unknown() for at, (a, b) in enumerate(pairs) if a not in {b, *changing}}
    changing.update(fresh.values())
    return old.with_shape(*(fresh.get(at, n) for at, n in enumerate(old.shape))) if fresh else old


def scan(operator: ScopedOperator) -> Results:
    """Scan."""
    graph, scanned = operator.attribute("body"), operator.attribute("num_scan_inputs")
    inputs = list(map(str, operator.inputs))
    if operator.opset < 9 and operator.attribute("scan_input_directions") is None:
        if operator.input(0):
            operator.refuse("sequence_lens")
        graph = _for_one_sample(operator, graph, scanned)
        inputs, scanned = inputs[1:], len(inputs) - 1
    count, outputs = len(inputs) - scanned, [value.name for value in graph.output]
    names = [value.name for value in graph.input]
    if not 0 <= count < len(inputs) == len(names) or len(outputs) < max(
        count, operator.output_count
    ):
        raise tl.UsageError(f"has a body whose inputs and outputs do not fit its {count} states.")

    def listed(name: str, size: int) -> Sequence[int]:
        return operator.attribute(name) or (0,) * size

    sequences = {}
    settings = (listed(f"scan_input_{name}", scanned) for name in ("axes", "directions"))
    for name, value, axis, backward in zip(names[count:], inputs[count:], *settings, strict=True):
        leading = moved(operator, value, axis, 0, rank_of(operator, value))
        sequences[name] = (
            operator.add(tl.layers.Slice(**_BACKWARD), leading) if backward else leading
        )
    operator.flush()
    specs = {name: operator.scope.values.specs.get(value) for name, value in sequences.items()}
    entries = {name: spec and spec.with_shape(*spec.shape[1:]) for name, spec in specs.items()}
    triples = list(zip(names[:count], inputs, _originals(graph, outputs), strict=False))
    handed_on = {name: before for name, before, after in triples if after == name}
    states = {name: (before, after) for name, before, after in triples if after != name}
    shown = sorted(at for at in operator.used if at >= count)
    repetition, results, ranks = _translated(
        operator, graph.node, states, [outputs[at] for at in shown], entries, handed_on
    )
    repetition.sequences, repetition.shown = sequences, results
    last, stacks = repetition.add(
        [names[at] for at in operator.used if at < count and names[at] in states]
    )
    found = dict(enumerate(map((handed_on | last).get, names[:count])))
    axes, directions = (
        listed(f"scan_output_{n}", len(outputs) - count) for n in ("axes", "directions")
    )
    for at, stack, rank in zip(shown, stacks, ranks, strict=True):
        ordered = (
            operator.add(tl.layers.Slice(**_BACKWARD), stack) if directions[at - count] else stack
        )
        found[at] = moved(
            operator, ordered, 0, axes[at - count], None if rank is None else rank + 1
        )
    return [found.get(at) for at in range(operator.output_count)]


def _for_one_sample(
    operator: ScopedOperator, body: onnx.GraphProto, scanned: int
) -> onnx.GraphProto:
    """Return a graph that scans one sample as opset 9 does. Opset 8 does that for a batch."""
    inputs, outputs = (
        [onnx.ValueInfoProto(name=operator.scope.fresh(value.name, "sample")) for value in values]
        for values in (body.input, body.output)
    )
    operator.scope.read.update(value.name for value in outputs)
    node = onnx.helper.make_node(
        "Scan",
        [value.name for value in inputs],
        [value.name for value in outputs],
        body=body,
        num_scan_inputs=scanned,
        scan_input_directions=operator.attribute("directions") or (0,) * scanned,
    )
    return onnx.helper.make_graph([node], "sample", inputs, outputs)
