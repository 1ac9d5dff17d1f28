"""A test rig: a model that holds just the layer under test, and data to run it on."""

import zlib
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph
from tapeloom_plugins.tools.conformance.example import Values, draw

Arrays = dict[str, tl.Array]


@attrs.frozen(eq=False)
class Rig:
    """A layer and a description of its inputs, as an `Example` gives them."""

    layer: tl.Layer
    inputs: tuple[Any, ...]

    @property
    def drawn(self) -> dict[str, Any]:
        """The inputs that get random values, by name. Constants and omitted ones are left out."""
        return {
            f"input_{position}": given
            for position, given in enumerate(self.inputs)
            if isinstance(given, tuple | Values)
        }

    @property
    def has_surrogate_gradient(self) -> bool:
        """Whether the layer, or one of its settings, says that its gradient is no derivative."""
        parts = (self.layer, *attrs.astuple(self.layer, recurse=False))
        return any(isinstance(x, tl.Layer | tl.Activation) and x.surrogate_gradient for x in parts)

    def sizes(self, batch: int = 3, length: int = 5) -> dict[str, int]:
        """Give every free axis a size of its own, so that a mix-up of axes shows."""
        shapes = [getattr(given, "shape", given) for given in self.drawn.values()]
        names = dict.fromkeys(a for shape in shapes for a in shape if isinstance(a, str))
        names.pop("batch", None)
        return {"batch": batch} | {name: length + 2 * at for at, name in enumerate(names)}

    def arrays(self, batch: int = 3, length: int = 5, seed: int = 0) -> Arrays:
        """Return inputs for the model."""
        random, sizes = np.random.default_rng([seed, batch]), self.sizes(batch, length)
        return {name: draw(given, sizes, random) for name, given in self.drawn.items()}

    def wire(self, *, shifted: bool = False) -> tuple[list[tl.Input], dict[str, tl.Tensor]]:
        """Call a new copy of the layer. If `shifted`, add a parameter to a float first input."""
        sources = {
            name: tl.Input(name, getattr(given, "shape", given), getattr(given, "dtype", None))
            for name, given in self.drawn.items()
        }
        operands = [
            tl.layers.Constant(given)()
            if isinstance(given, np.ndarray)
            else sources.get(f"input_{position}")
            for position, given in enumerate(self.inputs)
        ]
        if shifted and "input_0" in sources and sources["input_0"].dtype is None:
            operands[0] = tl.layers.Add()(operands[0], tl.Parameter((), name="shift"))
        layer = attrs.evolve(self.layer)
        # A cell takes its optional inputs by keyword, but its node has them by position.
        call = tl.Layer.__call__ if isinstance(layer, tl.Cell) else type(layer).__call__
        result = call(layer, *operands, name="layer")
        outputs = result if isinstance(result, tuple | list) else [result]
        return list(sources.values()), {f"output_{at}": item for at, item in enumerate(outputs)}

    def graph(self, *, shifted: bool = False) -> Graph:
        """Return the graph of `wire`."""
        return tl.Model(*self.wire(shifted=shifted), backend="numpy").graph

    def model(
        self,
        graph: Graph | None = None,
        *,
        dtype: str = "float64",
        backend: str = "numpy",
        seed: int = 0,
    ) -> tl.Model:
        """Return a model with random weights, because zeros and ones can hide mistakes."""
        graph = graph or self.graph()
        model = tl.Model.from_graph(graph, dtype=dtype, backend=backend, threads=1, seed=seed)
        for parameter in graph.parameters:
            name = str(parameter.name)
            if name != "shift":
                low = 0.1 if parameter.statistic or not parameter.trainable else -0.3
                nudge = _random_for(name).uniform(low, 0.3, parameter.shape)
                model.parameters[name] = model.backend.download(model.parameters[name]) + nudge
        return model


def _random_for(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def by_name(model: tl.Model, outputs: Any) -> Arrays:
    """Return a model's outputs as a dict, even if there is only one."""
    return outputs if isinstance(outputs, dict) else {next(iter(model.graph.outputs)): outputs}


def output_gradients(outputs: Mapping[str, tl.Array]) -> Arrays:
    """Return arbitrary gradients that depend only on the outputs' names and shapes."""
    return {
        name: _random_for(name).standard_normal(array.shape)
        for name, array in outputs.items()
        if array.dtype.kind == "f"
    }


def is_differentiable(graph: Graph) -> bool:
    """Whether a backward pass can run."""
    return all(node.layer.differentiable for node in graph.nodes)


def gradient_label(name: str) -> str:
    """Return the key of an input's or parameter's gradient in the results of `run`."""
    return f"the gradient of {name}"


def run(model: tl.Model, arrays: Arrays, *, training: bool = True, tape: Any = None) -> Arrays:
    """Return the outputs and every gradient, each under a label that suits a message."""
    if not is_differentiable(model.graph):
        return by_name(model, model.predict(arrays))
    tape = tape or model.tape(training=training, noise=0)
    outputs = by_name(model, tape.forward(arrays))
    gradients = tape.backward(output_gradients(outputs))
    found = gradients.inputs | gradients.parameters
    return outputs | {gradient_label(name): array for name, array in found.items()}
