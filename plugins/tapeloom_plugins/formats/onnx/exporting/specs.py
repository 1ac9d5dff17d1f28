"""Each value's dtype and shape at all sizes of the free axes, those in branches and loops too."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Node, conditions, free_specs, infer
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.branch import If
from tapeloom_plugins.layers.control.counter import LoopCounter
from tapeloom_plugins.layers.control.loop import Loop

WRITE_BACK = "Write the weights back into the original file instead."


class Inner(NamedTuple):
    """A body under names of its own. `inputs` go by the position of the node's input for each."""

    inputs: dict[int, str]
    nodes: list[Node]
    results: list[str]


def bodies_of(node: Node) -> list[Inner]:
    """Return the bodies of an imported branch or loop. Any other node has none."""

    def placed(body: Body, label: str) -> Inner:
        prefix, first = f"{node.name}/{label}/", len(node.inputs) - len(body.inputs)
        inputs = [prefix + name for name in body.inputs]
        return Inner(dict(enumerate(inputs, first)), *body.placed(prefix, inputs))

    if isinstance(layer := node.layer, If):
        return [placed(layer.then, "then"), placed(layer.otherwise, "else")]
    return [placed(layer.body, "step")] if isinstance(layer, Loop | LoopCounter) else []


class Specs(dict[str, tl.Spec]):
    """The spec of each of a graph's values, by name."""

    @classmethod
    def of(cls, graph: Graph, dtype: DTypeLike) -> "Specs":
        """Apply the shape rules."""
        try:
            specs = cls(free_specs(graph, dtype))
        except tl.UsageError as error:
            raise tl.UsageError(
                f"Cannot export: {error} Fix the sizes with tapeloom.tasks.set_input_shapes."
            ) from error
        specs._enter(graph.nodes, dtype)
        return specs

    def _enter(self, nodes: Iterable[Node], dtype: DTypeLike) -> None:
        """Add the values in the nodes' bodies, at any depth, but for bodies that do not fit."""
        for node, inner in [(each, body) for each in nodes for body in bodies_of(each)]:
            layer, given = node.layer, [self[str(name)] for name in node.inputs]
            given = layer.step_specs(given) if isinstance(layer, Loop | LoopCounter) else given[1:]
            inputs = dict(zip(inner.inputs.values(), given, strict=True))
            graph = Graph(tuple(tl.Input(name, ()) for name in inputs), (), tuple(inner.nodes), {})
            with contextlib.suppress(tl.UsageError):
                self.update(infer(graph, inputs, dtype)[1])
                self._enter(inner.nodes, dtype)

    def __missing__(self, name: str) -> NoReturn:
        raise tl.UsageError(f"has a branch or step that does not fit its inputs. {WRITE_BACK}")

    def site(self, node: Node, dtype: DTypeLike, *, stateful: bool = False) -> tl.Site:
        """Return a node with its specs."""
        inputs = tuple(self[name] if name else None for name in node.inputs)
        state = node.layer.state(*inputs) if stateful else {}
        parameters = {
            role: tl.Spec(self[use.name].shape[:: -1 if use.transposed else 1], dtype)
            for role, use in node.parameters.items()
        }
        carried = {role: tl.Spec(shape, dtype) for role, shape in state.items()}
        outputs = tuple(self[name] for name in node.outputs)
        return tl.Site(node, inputs, outputs, parameters, carried)

    def inlined(self, nodes: Iterable[Node], dtype: DTypeLike) -> Iterator[Node]:
        """Yield the nodes that a model runs, such as a product and a softmax for one `Dense`."""
        for node in nodes:
            parts = None
            if not isinstance(node.layer, If | Loop | LoopCounter | tl.Loss):
                inputs = self.site(node, dtype).inputs
                with contextlib.suppress(conditions.FreeSizeError), conditions.unconditionally():
                    parts = node.layer.inlined_nodes(node, inputs, dtype)
            yield from [node] if parts is None else self.inlined(parts, dtype)
