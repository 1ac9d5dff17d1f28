"""Turning a model into a snapshot, and back."""

import copy
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import numpy as np

from tapeloom._base.errors import FileError
from tapeloom._base.settings import NonNegative, checked
from tapeloom._graph.bounds import as_bounds
from tapeloom._graph.call import Shape
from tapeloom._graph.graph import Graph
from tapeloom._graph.layer import Layer
from tapeloom._graph.node import Node, Use
from tapeloom._graph.tensors import Input, Parameter
from tapeloom._model.model import Model
from tapeloom._plugins.component import describe, rebuild
from tapeloom._snapshots.sections import FOR_USE, SNAPSHOT_VERSION, Arrays, Snapshot
from tapeloom._snapshots.upgrade import upgrade, well_formed


def describe_graph(graph: Graph) -> dict[str, Any]:
    """Return a graph as plain data."""
    return {
        "inputs": [describe(attrs.asdict(source)) for source in graph.inputs],
        "parameters": {
            source.name: {
                "shape": list(source.shape),
                "trainable": source.trainable,
                "statistic": source.statistic,
            }
            | ({"bounds": [end.tolist() for end in source.bounds]} if source.bounds else {})
            for source in graph.parameters
        },
        "nodes": [
            {
                "name": node.name,
                "layer": describe(node.layer),
                "inputs": list(node.inputs),
                "outputs": list(node.outputs),
                "parameters": {role: attrs.asdict(use) for role, use in node.parameters.items()},
            }
            for node in graph.nodes
        ],
        "outputs": dict(graph.outputs),
        "output_batch_axes": dict(graph.output_batch_axes),
        "one_at_a_time": graph.one_at_a_time,
    }


def rebuild_graph(saved: Mapping[str, Any]) -> Graph:
    """Undo `describe_graph`."""
    nodes = (
        Node(
            checked("A node's name", node["name"], str),
            checked("A node's layer", rebuild(node["layer"]), Layer),
            checked("A node's inputs", node["inputs"], tuple[str | None, ...]),
            checked("A node's outputs", node["outputs"], tuple[str, ...]),
            {role: _checked_use(use) for role, use in node["parameters"].items()},
        )
        for node in saved["nodes"]
    )
    return Graph(
        tuple(Input(**source) for source in saved["inputs"]),
        tuple(_rebuild_parameter(name, source) for name, source in saved["parameters"].items()),
        tuple(nodes),
        dict(checked("outputs", list(saved["outputs"].items()), tuple[tuple[str, str], ...])),
        {k: checked("A batch axis", axis, int) for k, axis in saved["output_batch_axes"].items()},
        checked("one_at_a_time", saved["one_at_a_time"], bool),
    )


def _rebuild_parameter(name: str, saved: Mapping[str, Any]) -> Parameter:
    """A file holds no first value, so that is the nearest to 0 that the bounds allow."""
    bounds = as_bounds(saved.get("bounds"))
    return Parameter(
        saved["shape"],
        np.broadcast_to(np.clip(0.0, *bounds), saved["shape"]) if bounds else 0.0,
        name=checked("A parameter's name", name, str),
        trainable=checked("trainable", saved["trainable"], bool),
        statistic=checked("statistic", saved["statistic"], bool),
        bounds=bounds,
    )


def _checked_use(saved: Mapping[str, object]) -> Use:
    fields = attrs.fields_dict(Use)
    return Use(**{name: checked(name, value, fields[name].type) for name, value in saved.items()})


def model_snapshot(model: Model) -> Snapshot:
    """Return a model's snapshot. On a CPU its arrays are the live ones, not copies."""
    snapshot: Snapshot = {
        "version": SNAPSHOT_VERSION,
        "graph": describe_graph(model.graph),
        "dtype": model.dtype.name,
        "seed": model.seed,
        "parameters": model.parameters.on_host(),
        "metadata": model.metadata,
    }
    if model.precision == "mixed":
        snapshot["precision"] = model.precision
    if model._tapes:
        snapshot["tapes"] = model._tapes
    return snapshot


def weights_for_use(snapshot: Snapshot) -> Arrays:
    """Return the final weights if they were kept, or else the best, averaged or latest ones."""
    with well_formed():
        kept = snapshot.get("kept", {})
        chosen = next(filter(None, map(kept.get, FOR_USE)), {})
        weights = {**snapshot["parameters"], **chosen}
        check_arrays("weights", weights, {name: np.shape(array) for name, array in weights.items()})
    return weights


def check_arrays(what: str, arrays: Mapping[str, object], shapes: Mapping[str, Shape]) -> None:
    """Raise `FileError` unless `arrays` has exactly these names and shapes."""
    found = {
        k: a.shape if isinstance(a, np.ndarray) and a.dtype.kind in "biuf" else None
        for k, a in arrays.items()
    }
    for name in {**found, **shapes}:
        if name in found and found[name] is None:
            raise FileError(f"In the saved {what}, {name!r} is not an array of real numbers.")
        if name not in shapes or found.get(name) != tuple(shapes[name]):
            raise FileError(
                f"In the saved {what}, {name!r} has shape {found.get(name)}, "
                f"but should have {shapes.get(name)}."
            )


def model_from_snapshot(
    snapshot: Snapshot,
    *,
    live: bool = False,
    precision: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
) -> Model:
    """Build a model with the weights meant for use, or the `live` ones.

    Its precision is by default the saved one.
    """
    if "graph" not in snapshot:
        raise FileError("This holds weights but no graph. Build the model, and use load_weights.")
    snapshot = upgrade(snapshot, optimizer=False)
    with well_formed():
        graph = rebuild_graph(snapshot["graph"])
        weights = snapshot["parameters"] if live else weights_for_use(snapshot)
        check_arrays("parameters", weights, {str(p.name): p.shape for p in graph.parameters})
        seed = checked("seed", snapshot["seed"], NonNegative[int])
        dtype = checked("dtype", snapshot["dtype"], Literal["float32", "float64"])
        saved = checked("precision", snapshot.get("precision"), Literal["mixed"] | None)
        metadata = dict(snapshot["metadata"])
        tapes = checked("tapes", snapshot.get("tapes", 0), NonNegative[int])
    model = Model.from_graph(
        graph,
        weights,
        seed=seed,
        dtype=dtype,
        precision=precision,
        backend=backend,
        threads=threads,
    )
    if precision is None:  # With no warning: whoever only reads a file has asked for nothing.
        model.backend.mixed_precision = saved == "mixed"
    model.metadata, model._tapes = copy.deepcopy(metadata), tapes
    return model
