"""The file that a task writes itself into.

A task keeps its encoding in `model.metadata[KEY]`. It offers the service `whole_task_KEY`, a
function that takes the model and a `TaskFile`.
"""

import json
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

import tapeloom as tl
from tapeloom.extend import Names, registry
from tapeloom_plugins.formats.onnx.exporting.folding import fold_layouts
from tapeloom_plugins.formats.onnx.exporting.model import checked_model, export_model
from tapeloom_plugins.formats.onnx.exporting.traced import traced_activation
from tapeloom_plugins.formats.onnx.exporting.writing import Draft, Export, tensor_type
from tapeloom_plugins.formats.onnx.protos import names_in, rename
from tapeloom_plugins.formats.onnx.whole_task.arrays import ML_DOMAIN, Value

_SERVICE = "whole_task_"
# Opset 20 adds RegexFullMatch, and changes nothing that an exported network uses.
_OPSETS = {"": 20, ML_DOMAIN: 2}


class TaskFile:
    """A graph from raw values to answers, while it is being written.

    Attributes:
        state: Whether the network's recurrent state is to be inputs and outputs too.
        metadata: Plain data to store beside the graph, each entry as JSON.
    """

    def __init__(self, *, state: bool) -> None:
        self.state, self.metadata = state, dict[str, object]()
        self._draft = Draft(Names(), traced_activation)
        self._node = Export(self._draft, "task", np.dtype("float64"))
        self._inputs: list[onnx.ValueInfoProto] = []
        self._states: list[onnx.ValueInfoProto] = []

    def input(self, name: str, dtype: DTypeLike, meaning: str, axis: str = "rows") -> Value:
        """Add an input with one free axis. `meaning` is its description in the file."""
        self._inputs.append(self._declared(name, dtype, [axis], meaning))
        return Value(self._node, name, np.dtype(dtype))

    def output(self, name: str, value: Value, shape: Sequence[int | str], meaning: str) -> None:
        """Add an output."""
        self._draft.give(self._declared(name, value.dtype, shape, meaning), value.name)

    def network(self, model: tl.Model, inputs: Mapping[str, Value]) -> list[Value]:
        """Add the model's own graph, and return its outputs."""
        proto = export_model(model, state=self.state)
        fold_layouts(proto)
        graph, count = proto.graph, len(model.graph.outputs)
        states = [each for each in graph.input if each.name not in inputs]
        public = {each.name for each in (*states, *graph.output[count:])}
        names = {k: self._draft.fresh(f"network/{k}") for k in sorted(names_in(graph) - public)}
        for each in graph.input:
            if each.name in inputs:
                dtype = helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
                names[each.name] = inputs[each.name].astype(dtype).name
        rename(graph, names | {"": ""})
        self._draft.nodes += graph.node
        self._draft.initializers += graph.initializer
        self._inputs += states
        self._states += graph.output[count:]
        return [Value(self._node, each.name, model.dtype) for each in graph.output[:count]]

    def finished(self) -> onnx.ModelProto:
        """Return the file, without the nodes and weights that no output needs."""
        self._draft.outputs += self._states
        proto = checked_model(self._draft.graph(self._inputs), _OPSETS)
        helper.set_model_props(proto, {k: json.dumps(each) for k, each in self.metadata.items()})
        return proto

    def _declared(
        self, name: str, dtype: DTypeLike, shape: Sequence[int | str], meaning: str
    ) -> onnx.ValueInfoProto:
        if not name or self._draft.fresh(name) != name:
            raise tl.UsageError(
                f"A whole-task file cannot read a column named {name!r}, because it needs that "
                "name for another input or output. Rename the column, and train again."
            )
        return helper.make_tensor_value_info(name, tensor_type(dtype), shape, meaning)


def _task_of(model: tl.Model) -> str | None:
    offered = {entry.name for entry in registry.entries("services", third_party=False)}
    described = (key for key, value in model.metadata.items() if isinstance(value, dict))
    return next((key for key in described if f"{_SERVICE}{key}" in offered), None)


def export_task(model: tl.Model, *, state: bool) -> onnx.ModelProto:
    """Return the whole-task file of a task's model."""
    if (task := _task_of(model)) is None:
        raise tl.UsageError(
            "--whole-task (whole_task=True) needs a table model, a forecaster or a text model, "
            "but this model's metadata holds no encoding. Leave it out to export the network."
        )
    if state and task != "text":
        raise tl.UsageError(f"A {task} model carries no state between calls. Leave out state.")
    file = TaskFile(state=state)
    registry.find("services", _SERVICE + task)(model, file)
    return file.finished()


def warn_of_encoding(model: tl.Model) -> None:
    """Say that a plain export of a task's model is not the whole task."""
    if task := _task_of(model):
        message = (
            f"This export leaves out the {task} model's encoding, so the file takes encoded "
            "inputs and gives the network's own outputs. For one that goes from raw values to "
            "answers, pass --whole-task, or whole_task=True in Python."
        )
        warnings.warn(message, tl.TapeloomWarning, stacklevel=2)
