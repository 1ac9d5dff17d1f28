"""Calling a model on tensors. Its nodes are wired again, so the outer graph has only plain ones."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Names, Shared, checked
from tapeloom.internal import Borrowed, mark_batch

Wired: TypeAlias = tl.Input | tl.Parameter | tl.Tensor


@attrs.frozen
class Part(tl.Composite):
    """The nodes of `model`. Its one input is a dict of tensors by name, and so is its result."""

    model: Any

    def compose(self, inputs: Mapping[str, Wired]) -> dict[str, Wired]:
        graph, weights = self.model.graph, self.model.parameters.on_host()
        values = dict(inputs) | {
            source.name: Borrowed(
                source.shape,
                weights[source.name].copy(),
                name=source.name,
                trainable=source.trainable,
                statistic=source.statistic,
                bounds=source.bounds,
                owner=self.model,
            )
            for source in graph.parameters
        }
        values = wire_nodes(graph, values)
        return {name: values[value] for name, value in graph.outputs.items()}


class _Outputs(tuple[Wired, ...]):
    """A model's outputs in order. Each can also be looked up by its name, as in `predict`."""

    _by_name: Mapping[str, Wired]

    @classmethod
    def of(cls, by_name: Mapping[str, Wired]) -> Self:
        outputs = cls(by_name.values())
        outputs._by_name = by_name
        return outputs

    def __getitem__(self, key: Any) -> Any:
        return self._by_name[key] if isinstance(key, str) else super().__getitem__(key)


def wire_model(model: tl.Model, arguments: Sequence[object], name: str | None) -> Any:
    """Do the work of `Model.__call__`."""
    given = _by_name(model, arguments)
    inputs: Any = {s.name: _converted(s, given[s.name]) for s in model.graph.inputs}
    graph, part = model.graph, Part(model)
    checked("A part's name", name, str | None)
    outputs: Any = _singly(part, inputs, name) if graph.one_at_a_time else part(inputs, name=name)
    for key, output in outputs.items():
        if isinstance(output, tl.Tensor):
            axis = graph.output_batch_axes.get(key, 0)
            mark_batch(output, axis, one_at_a_time=graph.one_at_a_time)
    if len(outputs) == 1:
        return outputs.popitem()[1]
    renamed = any(key != value for key, value in model.graph.outputs.items())
    return outputs if renamed else _Outputs.of(outputs)


def _singly(part: Part, inputs: Mapping[str, Wired], name: str | None) -> dict[str, Any]:
    """Wire a model whose nodes are only right for a batch of one.

    The outer model will run a sample at a time, but it is wired at other batch sizes. So the part
    takes the first row, and its outputs are repeated for each row. At one row, both are copies.
    """
    graph = part.model.graph
    narrowed: Any = dict(inputs)
    repeats: Any = None
    for source, axis in zip(graph.inputs, graph.batch_axes(), strict=True):
        tensor: Any = inputs[source.name]
        if axis is None or tensor.shape[axis] == 1:
            continue
        if tensor.shape[axis] != "batch":
            raise tl.UsageError(
                f"{part.model!r} runs one sample at a time, so axis {axis} of its input "
                f"{source.name!r} must be the one named 'batch', but the shape is {tensor.shape}."
            )
        narrowed[source.name] = tensor[(*[slice(None)] * axis, slice(1))]
        column = tensor[tuple(slice(None) if at == axis else 0 for at in range(tensor.ndim))]
        repeats = np.zeros_like(column, "int64")
    outputs: Any = part(narrowed, name=name)
    for key, output in outputs.items():
        axis = graph.output_batch_axes.get(key, 0)
        if repeats is not None and output.shape[axis : axis + 1] == (1,):
            outputs[key] = np.take(output, repeats, axis)
    return dict(outputs)


def wire_nodes(graph: Graph, sources: Mapping[str, Wired]) -> dict[str, Wired]:
    """Call a graph's layers on placeholders for its inputs and parameters. Return every value."""
    values = dict(sources)
    # A wired node names its outputs, where an imported one may share its name with a parameter.
    names = Names({str(source.name) for source in graph.parameters})
    for node in graph.nodes:
        results: Any = tl.Layer.__call__(
            node.layer,
            *(values[name] if name else None for name in node.inputs),
            name=names.fresh(node.name),
            parameters={role: Shared(values[u.name], u) for role, u in node.parameters.items()},
        )
        results = results if isinstance(results, tuple) else (results,)
        values.update(zip(node.outputs, results, strict=True))
    return values


def _by_name(model: tl.Model, arguments: Sequence[Any]) -> dict[str, Wired]:
    """Return the tensor for each input, from separate arguments, one list or one dict."""
    names = [source.name for source in model.graph.inputs]
    whole = len(arguments) == 1 and isinstance(arguments[0], Mapping | list | tuple)
    given = arguments[0] if whole else arguments
    for tensor in given.values() if isinstance(given, Mapping) else given:
        if not isinstance(tensor, Wired):
            raise tl.UsageError(
                f"Calling a Model wires it into another, so it takes Inputs or layers' outputs, "
                f"but got {type(tensor).__name__}. To run it on arrays, use model.predict."
            )
    if isinstance(given, Mapping) and given.keys() == set(names):
        return dict(given)
    if not isinstance(given, Mapping) and len(given) == len(names):
        return dict(zip(names, given, strict=True))
    came = list(given) if isinstance(given, Mapping) else len(given)
    raise tl.UsageError(f"{model!r} takes a tensor for each of {names}, but got {came}.")


def _converted(source: tl.Input, tensor: Wired) -> Wired:
    """Check a tensor against the input that it stands for, and give it that input's type."""
    if source.shape is not None and (
        len(source.shape) != len(tensor.shape)
        or any(
            isinstance(a, int) and a != b for a, b in zip(source.shape, tensor.shape, strict=True)
        )
    ):
        raise tl.UsageError(
            f"The model's input {source.name!r} has shape {source.shape}, but was given a tensor "
            f"of shape {tensor.shape}. Give it one with the same fixed sizes."
        )
    needed, given = (np.dtype(each.dtype or "float32") for each in (source, tensor))
    if needed == given or needed.kind == given.kind == "f":
        return tensor
    if not np.can_cast(given, needed, "same_kind" if needed.kind == "f" else "safe"):
        raise tl.UsageError(
            f"The model's input {source.name!r} is {needed}, but was given {given}. "
            f"Give your Input that dtype, or convert with astype({needed.name!r})."
        )
    return tensor.astype(needed)
