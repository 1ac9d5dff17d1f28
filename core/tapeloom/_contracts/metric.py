"""The contract for metrics."""

from typing import Any, ClassVar, Literal

import attrs

from tapeloom._base.errors import MissingMethodError
from tapeloom._graph.call import Array, Shape
from tapeloom._plugins.component import Component, snake_case


@attrs.frozen
class Metric(Component):
    """A figure that is reported but not trained on, such as accuracy.

    `measure` scores each item, the trainer takes the weighted mean, and `finish` may transform it.
    """

    _kind = "metrics"

    logits: ClassVar[Literal["sigmoid", "softmax", "either"] | None] = None
    """The function whose logits it takes. If a model gives probabilities, it gets theirs."""

    @property
    def label(self) -> str:
        """Its key in a history: by default the class's name in snake case."""
        return snake_case(type(self).__name__)

    def for_sigmoids(self) -> "Metric":
        """Return the metric to use beside a loss that asks yes or no of each logit."""
        return self

    def measure(self, xp: Any, prediction: Array, target: Array) -> Array:
        """Return a value for each item, with the batch as the first axis."""
        raise MissingMethodError(f"{type(self).__name__} must define measure.")

    def bins(self, prediction: Shape) -> Shape | None:
        """Return the shape of a histogram, for a figure that is no mean of the items' values.

        `measure` then gives flat positions in it, on one more axis after the items'. `finish` gets
        the share of the items' weight that fell in each place.
        """
        return None

    def finish(self, mean: Any) -> float:
        """Turn the mean of the items' values into the figure."""
        return float(mean)
