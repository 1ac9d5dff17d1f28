"""Each value's dtype and shape at all sizes of the free axes, those in branches and loops too."""

from collections.abc import Iterator, Mapping

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Node, free_specs
from tapeloom_plugins.formats.onnx.exporting.bodies import WRITE_BACK, specs_inside


@attrs.frozen
class Specs(Mapping[str, tl.Spec]):
    """The spec of each of a graph's values, by name."""

    _specs: dict[str, tl.Spec]

    @classmethod
    def of(cls, graph: Graph, dtype: DTypeLike) -> "Specs":
        """Apply the shape rules."""
        try:
            specs = free_specs(graph, dtype)
        except tl.UsageError as error:
            raise tl.UsageError(
                f"Cannot export: {error} Fix the sizes with tapeloom.tasks.set_input_shapes."
            ) from error
        return cls(specs | specs_inside(graph.nodes, specs, dtype))

    def __getitem__(self, name: str) -> tl.Spec:
        if name not in self._specs:
            raise tl.UsageError(f"has a branch or step that does not fit its inputs. {WRITE_BACK}")
        return self._specs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def site(self, node: Node, dtype: DTypeLike, *, stateful: bool = False) -> tl.Site:
        """Return a node with its specs, for tracing."""
        inputs = tuple(self[name] if name else None for name in node.inputs)
        state = node.layer.state(*inputs) if stateful else {}
        parameters = {
            role: tl.Spec(self[use.name].shape[:: -1 if use.transposed else 1], dtype)
            for role, use in node.parameters.items()
        }
        carried = {role: tl.Spec(shape, dtype) for role, shape in state.items()}
        return tl.Site(
            node, inputs, tuple(self[name] for name in node.outputs), parameters, carried
        )
