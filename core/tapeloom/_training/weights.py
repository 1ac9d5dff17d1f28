"""All the parameters that a trainer works on: the model's, and those of its losses."""

from collections.abc import Sequence

from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.bounds import rounded_inward
from tapeloom._graph.tensors import Parameter
from tapeloom._model.model import Model


class Weights(NamedArrays):
    """The arrays of a model and its losses under one set of names. `flat` is the model's part.

    Attributes:
        of_losses: The losses' part, which the model never sees.
        bounds: Those of the parameters that have any, on the host and in the model's dtype.
    """

    def __init__(self, model: Model, declared: Sequence[Parameter]) -> None:
        own = {str(p.name): p for p in declared if str(p.name) not in model.parameters}
        shapes = {name: parameter.shape for name, parameter in own.items()}
        self._of_model = model.parameters
        self.of_losses = NamedArrays(shapes, model.dtype, model.backend)
        for name, parameter in own.items():
            self.of_losses[name] = model._draw(parameter)
        self._backend, self._views = model.backend, {**model.parameters, **self.of_losses}
        self.flat, self.ranges = model.parameters.flat, model.parameters.ranges
        self.bounds = {
            str(p.name): rounded_inward(p.bounds, model.dtype) for p in declared if p.bounds
        }

    def holder(self, name: str) -> NamedArrays:
        """Return the part whose flat buffer holds a parameter."""
        return self.of_losses if name in self.of_losses else self._of_model

    def adjoin(self, first: str, second: str) -> bool:
        """Whether one parameter ends where the other starts."""
        holder = self.holder(first)
        return second in holder and holder.ranges[first].stop == holder.ranges[second].start
