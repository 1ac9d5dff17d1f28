"""If, and cutting out the nodes that a branch or a loop's body needs."""

from collections.abc import Collection, Iterable, Sequence

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formats.onnx.importing.fusing import fuse_gelu
from tapeloom_plugins.formats.onnx.importing.operator import Results
from tapeloom_plugins.formats.onnx.importing.translation import ScopedOperator
from tapeloom_plugins.formats.onnx.importing.values import Origin
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.branch import If


def needed_by(
    results: Iterable[str], nodes: Sequence[Node], given: Collection[str] = ()
) -> tuple[list[Node], list[str]]:
    """Return the nodes behind `results`, back to the values `given`, and all that they take in."""
    wanted, kept = dict.fromkeys(results), []
    for node in reversed(nodes):
        if any(name in wanted and name not in given for name in node.outputs):
            wanted.update(dict.fromkeys(node.reads()))
            kept.append(node)
    made = {name for node in kept for name in node.outputs}
    return kept[::-1], [name for name in wanted if name not in made]


def if_layer(
    branches: Sequence[tuple[Sequence[Node], Sequence[str]]], *, at_binding: bool = False
) -> tuple[If, list[str]]:
    """Return the layer for two branches' nodes and results, and the values that it is given."""
    cut = [(*needed_by(results, nodes), results) for nodes, results in branches]
    values = list(dict.fromkeys(name for _, read, _ in cut for name in read))
    then, otherwise = (Body.of(values, nodes, results) for nodes, _, results in cut)
    return If(then, otherwise, at_binding), values


def branch(operator: ScopedOperator) -> Results:
    """If. A condition that cannot change leaves only its branch, as part of the outer graph."""
    scope, condition = operator.scope, str(operator.input(0))
    graphs = [operator.attribute(name) for name in ("then_branch", "else_branch")]
    if any(len(graph.output) != operator.output_count or graph.input for graph in graphs):
        raise tl.UsageError(f"needs branches with no inputs and {operator.output_count} outputs.")
    outputs = [[value.name for value in graph.output] for graph in graphs]
    if (known := scope.values.certain(condition)) is not None:
        taken = int(not known.item())
        return scope.inline(graphs[taken].node, outputs[taken])

    branches, specs, failures = [], [], []
    for graph, names in zip(graphs, outputs, strict=True):
        try:
            inner = scope.subgraph(graph.node, names, {}, {})
            branches.append((fuse_gelu(inner.nodes, scope.stored), inner.results))
            specs.append(inner.specs)
        except tl.UsageError as error:  # The other branch's problems are to be listed too.
            failures.append(error)
    if failures:
        raise failures[0]

    # An input with many possible values is worth a binding for each only if shapes depend on it.
    origin = scope.values.origin
    pairs = {at: (specs[0][at], specs[1][at]) for at in operator.used}
    operator.unranked = [at for at, (a, b) in pairs.items() if not (a and b and a.ndim == b.ndim)]
    differ = any(one and other and one != other for one, other in pairs.values())
    at_binding = origin(condition) <= (Origin.NUMBERS if differ else Origin.SWITCHES)
    # Sizes get a node of their own, since all that goes into a size must be known at binding.
    sizes = {
        at
        for at in operator.used
        if at_binding and all(origin(results[at]) <= Origin.SWITCHES for _, results in branches)
    }
    found: dict[int, str] = {}
    for group in filter(None, map(sorted, (operator.used - sizes, sizes))):
        chosen = [(nodes, [results[at] for at in group]) for nodes, results in branches]
        layer, values = if_layer(chosen, at_binding=at_binding)
        given = operator.add(layer, condition, *values, outputs=len(group))
        found.update(zip(group, given, strict=True))
    return [found.get(at) for at in range(operator.output_count)]
